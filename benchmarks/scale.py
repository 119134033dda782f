"""Time and memory: a model above 2 GB, a large folder, and ten times the samples, nodes and jobs; and decoding.

Usage: scale.py [large] [samples] [deep] [folder] [matrix] [decoding]
"""

import os
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from common import PEERS_WORK, SAMPLES, WORK, Cost, prepare, recipe_named, resolver_for, row, trtbuild
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from trtbuild.data.records import Record
from trtbuild.recipe.compose import Composer
from trtbuild.resolver.resolve import Resolver
from trtbuild.support import parallel

RANDOM = np.random.default_rng(0)
RECIPE = WORK / "scale/net.yaml"


def write_chain(layers: int, width: int, rows: int, external: bool = False) -> None:
    """Residual blocks of MatMul, Tanh and Add, with 32 samples."""
    shutil.rmtree(RECIPE.parent, ignore_errors=True)
    RECIPE.parent.mkdir(parents=True)
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, rows, width]) for name in ("t0", f"t{layers}")]
    model = helper.make_model(
        helper.make_graph([], "chain", ends[:1], ends[1:]), opset_imports=[helper.make_opsetid("", 17)], ir_version=8
    )
    for index in range(layers):
        weight = RANDOM.standard_normal((width, width), np.float32) / np.float32((width * layers) ** 0.5)
        model.graph.initializer.append(numpy_helper.from_array(weight, f"w{index}"))
        steps = ("MatMul", [f"t{index}", f"w{index}"], f"m{index}"), ("Tanh", [f"m{index}"], f"a{index}")
        for op, inputs, output in (*steps, ("Add", [f"t{index}", f"a{index}"], f"t{index + 1}")):
            model.graph.node.append(helper.make_node(op, inputs, [output]))
    onnx.save(model, RECIPE.with_name("net.onnx"), save_as_external_data=external, location="net.data")
    np.savez(RECIPE.with_name("data.npz"), t0=RANDOM.standard_normal((32, rows, width), np.float32))
    RECIPE.write_text("model: {path: net.onnx}\ncalibration: {data: data.npz}\n")


def large() -> None:
    write_chain(33, 4096, 4, external=True)
    size = RECIPE.with_name("net.data").stat().st_size / 1e9
    for precision in ("int8", "fp16"):
        cost = trtbuild("build", RECIPE, f"precision.default={precision}")
        row(f"{size:.2f} GB model, {precision}, to an engine", cost, f"{cost.gigabytes / size:.1f}x its size")


def tenfold(label: str, usual: int, run: Callable[[int], Cost]) -> None:
    small, big = run(usual), run(10 * usual)
    growth = f"{big.seconds / small.seconds:.1f}x the time, {big.gigabytes / small.gigabytes:.1f}x the memory"
    row(f"{usual:,} and {10 * usual:,} {label}", small, big, growth)


def samples() -> None:
    """MobileNetV3's pictures, shifted sideways to make more. Those for the gate stay as many."""
    prepare(recipe := recipe_named("mobilenetv3"))
    pictures, held_out = np.load(SAMPLES)["image"], f"validation.data={os.environ['DATA']}/imagenet/validation.csv"

    def run(words: tuple[str, ...], count: int) -> Cost:
        np.savez(SAMPLES, image=np.concatenate([np.roll(pictures, 20 * k, -1) for k in range(count // len(pictures))]))
        return trtbuild("build", recipe, *words, f"calibration.data={SAMPLES}", f"calibration.samples={count}")

    tenfold("samples, quantizing alone", len(pictures), partial(run, PEERS_WORK))
    tenfold("samples, the default build", len(pictures), partial(run, (held_out, "validation.samples=64")))


def deep() -> None:
    def run(words: tuple[str, ...], nodes: int) -> Cost:
        write_chain(nodes // 3, 16, 4)
        return trtbuild("build", RECIPE, *words)

    tenfold("nodes, quantizing alone", 2_000, partial(run, PEERS_WORK))
    tenfold("nodes, recovered and checked", 2_000, partial(run, ("target=onnx",)))


def folder() -> None:
    write_chain(1, 3, 8)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Relu(x) }'
    )
    onnx.save(model, RECIPE.with_name("net.onnx"))
    RECIPE.with_name("images").mkdir()
    Image.new("RGB", (8, 8)).save(RECIPE.with_name("one.ppm"))
    picture = RECIPE.with_name("one.ppm").read_bytes()
    for index in range(200_000):
        (RECIPE.with_name("images") / f"{index}.ppm").write_bytes(picture[:-4] + index.to_bytes(4))
    words = [
        f"calibration.data={RECIPE.with_name('images')}",
        "inputs.x.image.divide=255",
        f"cache_dir={WORK / 'cache'}",
    ]
    resolver = Resolver(Composer(RECIPE).recipe(words))
    _, started = resolver.chain.source.interface, time.perf_counter()
    row(f"choosing {len(resolver.data.calibration)} of 200,000 files", f"{time.perf_counter() - started:.2f} s")


def matrix() -> None:
    write_chain(2, 16, 4)
    file = RECIPE.with_name("matrix.yaml")

    def run(jobs: int) -> Cost:
        file.write_text(f"recipes: [net.yaml]\naxes: {{seed: {list(range(jobs))}}}\noverrides: {{target: onnx}}\n")
        return trtbuild("matrix", file)

    tenfold("jobs of a matrix", 20, run)
    cached = trtbuild("matrix", file, cold=False)
    row("the same again", cached, f"{1000 * cached.seconds / 200:.0f} ms a job")


def decoding() -> None:
    """The images of the ResNet-18 recipe, on all cores. Needs the [torch] extra."""
    import timm.data
    import torch

    resolver, cores = resolver_for(recipe_named("resnet18"), "validation.enabled=false"), parallel.usable_cores()
    transform = timm.data.create_transform(224, crop_pct=0.95, interpolation="bicubic")
    dataset = timm.data.ImageDataset(resolver.recipe.calibration.data, input_img_mode="RGB", transform=transform)
    feeder = resolver.data.calibration.feeder
    records = [Record("", {"file": Path(name)}) for name in dataset.filenames(absolute=True)] * 4
    loader = torch.utils.data.DataLoader(torch.utils.data.ConcatDataset([dataset] * 4), 32, num_workers=cores)
    results = []
    for label, run in (
        ("trtbuild", lambda: [feed["image"] for feed in parallel.ordered_map(feeder.feed, records, cores)]),
        ("timm", lambda: [batch.numpy() for batch, _ in loader]),
    ):
        started = time.perf_counter()
        results.append(run())
        row(f"{label}, {len(records):,} images", f"{time.perf_counter() - started:.2f} s")
    row("largest difference", f"{np.abs(np.concatenate(results[0]) - np.concatenate(results[1])).max():.1e}")


if __name__ == "__main__":
    JOBS = {each.__name__: each for each in (large, samples, deep, folder, matrix, decoding)}
    for name in sys.argv[1:] or list(JOBS)[:-1]:
        JOBS[name]()

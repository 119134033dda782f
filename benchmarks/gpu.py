"""Calibration and latency on a GPU, with ResNet-50, ViT-B and random weights. Needs the [gpu] and [torch] extras.

Usage: gpu.py [calibration] [latency] [fp8] [peer] [vit]
"""

import re
import sys
import time

import numpy as np
import timm
import torch
from common import HERE, PEER_MODEL, PEERS_WORK, WORK, manifest, row, timed, trtbuild

from trtbuild import exporters
from trtbuild.calibration import table
from trtbuild.runtime import worker
from trtbuild.runtime.loaded import Loaded

COUNT, BATCH = 1024, 64
MODEL, SAMPLES, RECIPE = WORK / "resnet50.onnx", WORK / "gpu.npz", WORK / "gpu.yaml"
SHAPE = [BATCH, 3, 224, 224]


def network() -> torch.nn.Module:
    """With normalisation statistics that fit its weights, so that activations are of a trained model's size."""
    torch.manual_seed(0)
    model = timm.create_model("resnet50", zero_init_last=False).cuda()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    for block in (each for each in model.modules() if hasattr(each, "bn3")):
        torch.nn.init.constant_(block.bn3.weight, 0.2)
    with torch.no_grad():
        model(torch.from_numpy(np.load(SAMPLES)["image"][:BATCH]).cuda())
    return model.eval()


def prepare() -> None:
    torch.manual_seed(0)
    blobs = torch.nn.functional.interpolate(torch.randn(COUNT, 3, 14, 14), size=224, mode="bicubic")
    np.savez(
        SAMPLES,
        image=(
            blobs * torch.rand(COUNT, 1, 1, 1) + torch.randn(COUNT, 3, 1, 1) / 2 + torch.randn_like(blobs) / 8
        ).numpy(),
    )
    exporters._export_classifier(network().cpu(), str(MODEL), 224)
    RECIPE.write_text(
        f"model: {{path: {MODEL.name}}}\ninputs: {{image: {{shape: {SHAPE}}}}}\ncalibration: "
        f"{{data: {SAMPLES.name}, samples: {COUNT}}}\n"
    )


def hooked_seconds() -> float:
    """A forward pass from host arrays, with torch.histc on each layer's input. It is given the ranges for free."""
    model, images, counts = network(), torch.from_numpy(np.load(SAMPLES)["image"]), {}

    def count(module: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        counts[module] = counts.get(module, 0) + torch.histc(inputs[0].abs(), 2048, 0, 16)

    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            module.register_forward_pre_hook(count)
    with torch.no_grad():
        for _ in range(2):  # The first warms up.
            torch.cuda.synchronize()
            started = time.perf_counter()
            for batch in images.split(BATCH):
                model(batch.cuda())
            torch.cuda.synchronize()
    return time.perf_counter() - started


def calibration() -> None:
    scales = {}
    for device in ("auto", "cpu"):
        cost = trtbuild("build", RECIPE, *PEERS_WORK, f"calibration.device={device}")
        inner = re.findall(r"took ([\d.]+ s) on the GPU", (WORK / "last.log").read_text())
        row(f"trtbuild on {manifest()['calibration_device']}", cost, *(f"the pass alone {each}" for each in inner))
        row("  seconds by stage", {name: each["seconds"] for name, each in manifest()["stages"].items()})
        scales[device] = table.read(WORK / "out/calibration.table").scales
    close = [abs(scale / scales["cpu"][name] - 1) <= 0.01 for name, scale in scales["auto"].items()]
    row("scales within 1% of the CPU's", f"{np.mean(close):.1%}")
    row("PyTorch with histogram hooks", f"{hooked_seconds():.2f} s")


def fp8() -> None:
    """As trtbuild writes it, with FP32 scales. The build fails if the engine is wrong."""
    trtbuild(
        "build",
        RECIPE,
        "precision.default=fp8",
        "calibration.samples=64",
        "validation.samples=32",
        "recovery.enabled=false",
        "validation.min_sqnr=8",
    )
    checks = (manifest()[key]["sqnr_db"] for key in ("validation", "engine_validation"))
    row("FP8: simulation, engine", *(f"{each} dB" for each in checks), f"{manifest()['latency']['median_ms']:.2f} ms")


def peer() -> None:
    ours = trtbuild("build", RECIPE, *PEERS_WORK)
    row(f"trtbuild on {manifest()['calibration_device']}", ours)
    theirs = timed(sys.executable, HERE / "peers.py", "ort-entropy", MODEL, SAMPLES, PEER_MODEL)
    row("ONNX Runtime, entropy", theirs, f"{theirs.seconds / ours.seconds:.1f}x trtbuild's time")


class _InHalf(torch.nn.Module):
    """FP32 at its ends, as ours is."""

    def __init__(self) -> None:
        super().__init__()
        self.model = network().half()

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.model(image.cuda().half()).float()


def latency() -> None:
    trtbuild("build", RECIPE, "precision.default=fp16", "calibration.samples=32", "validation.samples=32")
    record, runtime = manifest(), manifest()["runtime"]["name"]
    row("trtbuild, FP16", f"{record['latency']['median_ms']:.3f} ms", f"verified: {record['engine_verified']}")
    exporters._export_classifier(_InHalf(), str(half := WORK / "half.onnx"), 224)
    with worker.Session() as session:
        session.start(runtime)
        engine = Loaded(session, session.ask("build", model=str(half), profiles=[{"image": [SHAPE] * 3}])[0])
        engine.run({"image": np.load(SAMPLES)["image"][:BATCH]})
        direct = engine.latency()["median_ms"]
    row("exported in half precision", f"{direct:.3f} ms", f"ours is {record['latency']['median_ms'] / direct - 1:+.1%}")


def _graphed_ms(model: torch.nn.Module, images: torch.Tensor) -> float:
    """The median time of one pass under a CUDA graph."""
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.no_grad():
        model(images)
        with torch.cuda.graph(graph):
            model(images)
    for _ in range(200):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return float(np.median(times))


def vit() -> None:
    torch.manual_seed(0)
    model, recipe = timm.create_model("vit_base_patch16_224").eval(), WORK / "vit.yaml"
    for name, values in model.named_parameters():
        if name.endswith(("bias", "cls_token")):  # They start at 0, and TensorRT would drop them.
            torch.nn.init.normal_(values, std=0.05)
    exporters._export_classifier(model, str(WORK / "vit.onnx"), 224)
    np.savez(WORK / "vit.npz", image=(images := torch.randn(SHAPE))[:16].numpy())
    recipe.write_text(
        f"model: {{path: vit.onnx}}\ninputs: {{image: {{shape: {SHAPE}}}}}\ncalibration: {{data: vit.npz}}\n"
    )
    trtbuild("build", recipe, "precision.default=fp16")
    ours, theirs = manifest()["latency"]["median_ms"], _graphed_ms(model.cuda().half(), images.cuda().half())
    row("ViT-B in FP16", f"{ours:.2f} ms", f"{manifest()['engine_validation']['sqnr_db']} dB")
    row("PyTorch in half precision", f"{theirs:.2f} ms", f"ours is {ours / theirs - 1:+.1%}")


if __name__ == "__main__":
    parts = {"calibration": calibration, "latency": latency, "fp8": fp8, "peer": peer, "vit": vit}
    names = sys.argv[1:] or list(parts)
    if names != ["vit"]:
        prepare()
    for name in names:
        parts[name]()

"""Decoders on a GPU: generating text, and the time of one step. Needs the [gpu] and [torch] extras.

Usage: decoder.py generate [NAME [OVERRIDE...]]   recipes/decoder.yaml in FP16 and INT4, beside PyTorch's tokens
       decoder.py speed [PRECISION] [OVERRIDE...]  a Llama of 1.1 B random weights, one token a step

NAME is a Hugging Face name or folder of a GPT-2 with 12 heads. Where no GPU runs the engines, they are only built.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml
from common import HERE, WORK, manifest, row, trtbuild

from trtbuild import load
from trtbuild.exporters import decoders, loading
from trtbuild.runtime.engine import Engine

PROMPTS = ("The ferry to the island leaves at", "In 1969, the first people", "To make bread, you need")
NEW_TOKENS = 48
NEAR_TIE = 0.15  # Between two logits. GPT-2's are about 100, where FP16 steps by 0.06.
LLAMA = transformers.LlamaConfig(
    vocab_size=32000,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    attn_implementation="eager",
)


def was_run(label: str) -> bool:
    """Prints what the last build's gate and engine check found."""
    record = manifest()
    for side, verdict in (("simulated", record["validation"]), ("engine", record["engine_validation"])):
        figures = (verdict["passed"], verdict["outputs"][0]["measures"]) if verdict else (record["engine_note"],)
        row(f"{label}, {side}", *figures)
    return record["engine_verified"]


def greedy(engine: Engine, prompt: list[int]) -> list[int]:
    made, tokens = [], prompt
    engine.reset()
    while len(made) < NEW_TOKENS:
        tokens = [int(engine(input_ids=np.array([tokens]))["logits"][0, -1].argmax())]
        made += tokens
    return made


def generate(name: str = "distilbert/distilgpt2", *overrides: str) -> None:
    is_folder = Path(name).is_dir()
    name = str(Path(name).absolute()) if is_folder else name
    words = [f"model.args.name={name}", f"tokenizer.path={'' if is_folder else 'hf://'}{name}/tokenizer.json"]
    model, tokenizer = loading.pretrained(name, "CausalLM"), loading.tokenizer(name)
    for precision in ("fp16", "int4"):
        cost = trtbuild(
            "build", HERE.parent / "recipes/decoder.yaml", f"precision.default={precision}", *words, *overrides
        )
        row(f"{precision}, build", cost)
        if not was_run(precision):
            continue
        engine = load(WORK / "out")
        for prompt in map(tokenizer.encode, PROMPTS):
            made = greedy(engine, prompt)
            with torch.no_grad():
                logits = model(torch.tensor([prompt + made])).logits[0, len(prompt) - 1 : -1]
            gaps = logits.max(1).values - logits[range(NEW_TOKENS), made]
            same = next((step for step, gap in enumerate(gaps) if gap), NEW_TOKENS)
            verdict = "only near ties differ" if gaps.max() < NEAR_TIE else "it leaves PyTorch's choices"
            row(f"{precision}, PyTorch's tokens", f"the first {same} of {NEW_TOKENS}", f"gap {gaps.max():.3f}", verdict)
            print(repr(tokenizer.decode(prompt + made)))


def llama_recipe() -> Path:
    """The model is written once."""
    folder, heads, size = WORK / "llama", LLAMA.num_key_value_heads, LLAMA.head_dim
    if not (recipe := folder / "llama.yaml").exists():
        folder.mkdir(exist_ok=True)
        torch.manual_seed(0)
        text = torch.randint(LLAMA.vocab_size, (16, 16))
        decoders.export_causal(transformers.LlamaForCausalLM(LLAMA).eval(), str(folder / "llama.onnx"), text[:2])
        np.savez(folder / "text.npz", input_ids=text.numpy())
        cache = {key: [1, heads, length, size] for key, length in (("min", 0), ("opt", 128), ("max", 256))}
        content = {
            "model": {"path": "llama.onnx", "edits": [{"io": "fp16"}]},
            "inputs": {
                "input_ids": {"shape": {"min": [1, 1], "opt": [1, 1], "max": [1, 8]}},
                "past.*": {"state_of": "present.*", "shape": cache},
            },
            "calibration": {"data": "text.npz", "samples": 4},
            # Random weights have no accuracy to keep, but an engine that gives nonsense still fails.
            "validation": {"min_sqnr": 3, "samples": 3},
            "recovery": {"enabled": False},
            "target": "rtx",
        }
        recipe.write_text(yaml.safe_dump(content))
    return recipe


def speed(precision: str = "int4", *overrides: str) -> None:
    cost = trtbuild("build", llama_recipe(), f"precision.default={precision}", *overrides)
    record = manifest()
    row(f"{precision}, build", cost, f"{sum(each['macs'] > 0 for each in record['layers'].values())} layers")
    if was_run(precision):
        own, half = (record["latency"][key] for key in ("median_ms", "fp16_median_ms"))
        row(
            f"one token on {record['latency']['gpu']}",
            f"{own:.3f} ms",
            f"FP16 {half:.3f} ms",
            f"{half / own:.2f} times",
        )


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in ("generate", "speed"):
        sys.exit(__doc__)
    globals()[sys.argv[1]](*sys.argv[2:])

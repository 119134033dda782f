"""trtbuild beside ModelOpt, ONNX Runtime and NNCF: time, memory, accuracy and INT8 share, as Markdown.

Usage: compare.py [--tools A,B] [--no-scores] [NAME ...]

Each tool is a whole process with a cold cache. All get the same samples: the peers, and `trtbuild-entropy`, which does
the peers' work, get them preprocessed in one .npz. `trtbuild` is the default build, from the files to a checked engine.
`trtbuild-int8` is that with every layer held in INT8 and the gate opened, to compare accuracy at the peers' share.
"""

import argparse
from pathlib import Path

import peers
from common import (
    HERE,
    ON_ARRAYS,
    PEER_MODEL,
    SAMPLES,
    WORK,
    Cost,
    Failed,
    manifest,
    peer,
    prepare,
    recipe_named,
    resolver_for,
    trtbuild,
)
from scoring import Scorer

from trtbuild.recipe.compose import as_words

TOOLS = [
    "trtbuild-entropy",
    "trtbuild",
    "trtbuild-int8",
    *(tool for tool in peers.TOOLS if tool != "ort-entropy-whole"),
]
REPEATED_UNDER_SECONDS = 5  # Shorter runs are noisier, and take the median of three.


def run(tool: str, recipe: Path, model: Path) -> tuple[Cost, Path | None, str]:
    """The cost, the graph that was written, and the seconds of the pass over the samples where they are known."""

    def once() -> Cost:
        if tool == "trtbuild-int8":
            pinned = [{"layers": list(resolver_for(recipe).model.network.layers), "precision": "int8"}]
            words = as_words({"precision.overrides": pinned, "validation.min_sqnr": -99, "target": "onnx"})
            return trtbuild("build", recipe, *words)
        if tool.startswith("trtbuild"):
            return trtbuild("build", recipe, *(ON_ARRAYS if tool != "trtbuild" else ()))
        return peer(tool, model, SAMPLES)

    cost = once()
    if cost.seconds < REPEATED_UNDER_SECONDS:
        cost = sorted([cost, once(), once()], key=lambda each: each.seconds)[1]
    if tool == "floor":
        return cost, None, f"{float(PEER_MODEL.read_text()):.2f}"
    if tool.startswith("trtbuild"):
        return cost, WORK / "out/model.onnx", f"{manifest()['stages']['statistics']['seconds']:.2f}"
    return cost, PEER_MODEL, ""


def line(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(path.stem for path in HERE.glob("recipes/*.yaml")))
    parser.add_argument("--tools", type=lambda text: text.split(","), default=TOOLS)
    parser.add_argument("--no-scores", action="store_true")
    arguments = parser.parse_args()
    columns = ["model", "tool", "s", "GB", "pass, s", "metric", "agreement", "SQNR, dB", "INT8"]
    line(*columns)
    line(*["---"] * len(columns))
    for recipe in map(recipe_named, arguments.names):
        model = prepare(recipe)
        scorer = None if arguments.no_scores else Scorer(recipe, model)
        for tool in arguments.tools:
            try:
                cost, written, pass_seconds = run(tool, recipe, model)
                figures = scorer.figures(written) if scorer else []
                line(recipe.stem, tool, f"{cost.seconds:.2f}", f"{cost.gigabytes:.2f}", pass_seconds, *figures)
            except Failed as error:
                line(recipe.stem, tool, f"{error.args[0]}: {error.args[-1].splitlines()[-1][:120]}")
            except Exception as error:  # A peer may write a graph that does not run.
                line(recipe.stem, tool, f"cannot be scored: {str(error)[:120]}")


if __name__ == "__main__":
    main()

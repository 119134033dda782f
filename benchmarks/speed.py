"""One model in depth, as whole processes.

Usage: speed.py quantize NAME    the work that the peers do, and cached builds
       speed.py sweep NAME       a sweep of 12 jobs against 12 runs of ModelOpt
       speed.py seeds NAME       the accuracy of five seeds
       speed.py verbs NAME       every verb, through the command and through Python

NAME is a file of benchmarks/recipes, or the path of any recipe.
"""

import shutil
import sys
from pathlib import Path

from common import ON_ARRAYS, SAMPLES, WORK, manifest, median, peer, prepare, recipe_named, row, timed, trtbuild
from scoring import Scorer

COMMAND = (sys.executable, "-m", "trtbuild")


def quantize(recipe: Path) -> None:
    model = prepare(recipe, "calibration.samples=128")
    ours = median(lambda: trtbuild("build", recipe, *ON_ARRAYS))
    row("trtbuild", ours, f"statistics {manifest()['stages']['statistics']['seconds']:.2f} s")
    row("trtbuild, nothing changed", median(lambda: trtbuild("build", recipe, *ON_ARRAYS, cold=False)))
    row("trtbuild, another algorithm", trtbuild("build", recipe, *ON_ARRAYS, "algorithm=mse", cold=False))
    for tool in ("floor", "ort-minmax", "ort-entropy", "ort-entropy-whole", "modelopt"):
        cost = median(lambda tool=tool: peer(tool, model, SAMPLES), 3 if tool in ("floor", "ort-minmax") else 1)
        row(tool, cost, f"{cost.seconds / ours.seconds:.1f}x trtbuild's time")


def sweep(recipe: Path) -> None:
    model, counts = prepare(recipe, "calibration.samples=128"), (32, 64, 128)
    one = median(lambda: trtbuild("build", recipe, *ON_ARRAYS))
    axes = "algorithm=entropy,minmax,percentile,mse", f"calibration.samples={','.join(map(str, counts))}"
    twelve = median(lambda: trtbuild("build", recipe, "-m", *ON_ARRAYS, *axes))
    row("one build", one)
    row("12 jobs", twelve, f"{twelve.seconds / one.seconds:.1f}x one build")
    theirs = [peer("modelopt", model, SAMPLES, count).seconds for count in counts for _ in range(4)]
    row("12 runs of ModelOpt", f"{sum(theirs):.0f} s", f"{sum(theirs) / twelve.seconds:.1f}x the sweep")


def seeds(recipe: Path) -> None:
    scorer = Scorer(recipe, prepare(recipe))
    row("", "metric", "agreement", "SQNR, dB", "INT8")
    row("float", *scorer.figures(None))
    for seed in range(5):
        trtbuild("build", recipe, f"seed={seed}", "target=onnx", cold=not seed)
        row(f"seed {seed}", *scorer.figures(WORK / "out/model.onnx"))


def verbs(recipe: Path) -> None:
    """In the order in which a user meets them, so that only the first build has a cold cache."""
    home, model = WORK / "verbs", prepare(recipe)
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir()
    own, out, cache = home / "net.yaml", home / "out", home / "cache"
    own.write_text(f"extends: {recipe}\noutput_dir: out\ncache_dir: cache\n")
    (home / "matrix.yaml").write_text("recipes: net.yaml\naxes: {precision: [int8, fp16]}\noutput_dir: jobs\n")

    def both(label: str, words: list[object], call: str = "", cold: bool = False) -> None:
        costs = []
        for command in ([*COMMAND, *words], [sys.executable, "-c", f"import trtbuild; trtbuild.{call}"])[
            : 1 + bool(call)
        ]:
            if cold:
                shutil.rmtree(cache, ignore_errors=True)
            costs.append(timed(*command))
        row(label, *costs)

    row("", "command", "Python")
    both("--help", ["--help"])
    both("doctor", ["doctor"])
    both("init", ["init", model, "--data", SAMPLES, "--output", home / "new.yaml"])
    both("check", ["check", own])
    both("build", ["build", own], f"build({str(own)!r})", cold=True)
    both("build, nothing changed", ["build", own], f"build({str(own)!r})")
    both("release, after that build", ["release", own], f"release({str(own)!r})")
    both("explain", ["explain", out])
    both("verify", ["verify", out])
    both("table show", ["table", "show", out])
    both("table diff", ["table", "diff", out, out])
    for form in ("trtexec", "triton", "deepstream"):
        both(f"export {form}", ["export", out, form])
    both("matrix of INT8 and FP16, the first cached", ["matrix", home / "matrix.yaml"])
    both("cache check", ["cache", "check", "--cache-dir", cache])
    both("release --locked, empty cache", ["release", own, "--locked"], f"release({str(own)!r}, locked=True)", True)
    words = [*ON_ARRAYS, "algorithm=entropy,mse", f"output_dir={home / 'sweep'}"]
    both("sweep of 2, empty cache", ["build", own, "-m", *words], f"sweep({str(own)!r}, {words})", cold=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    {"quantize": quantize, "sweep": sweep, "seeds": seeds, "verbs": verbs}[sys.argv[1]](recipe_named(sys.argv[2]))

"""trtbuild beside other quantizers, as whole processes with a cold cache.

Usage: speed.py quantize RECIPE    the work that the peers do; memory; cached builds
       speed.py sweep RECIPE       a sweep of 12 jobs against 12 runs of ModelOpt
       speed.py default RECIPE...  the whole default build against ModelOpt's quantization alone

The peers get the recipe's own calibration samples, preprocessed, in one .npz.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from common import PEERS_WORK, WORK, Cost, manifest, peer, row, timed, trtbuild

from trtbuild.recipe.compose import Composer
from trtbuild.resolver.resolve import Resolver

SAMPLES = WORK / "samples.npz"
ON_ARRAYS = (*PEERS_WORK, f"calibration.data={SAMPLES}")
REPEATS = 3


def prepare(recipe: Path, *overrides: str) -> Path:
    """Write SAMPLES, and return the recipe's model file."""
    resolver = Resolver(Composer(recipe).recipe([f"cache_dir={WORK / 'own-cache'}", *overrides]))
    feeds = [sample.load() for sample in resolver.data.calibration.samples]
    np.savez(SAMPLES, **{name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
    with resolver.model.on_disk() as model:
        (WORK / "source.onnx").write_bytes(model.read_bytes())
    return WORK / "source.onnx"


def median(run: Callable[[], Cost]) -> Cost:
    return sorted((run() for _ in range(REPEATS)), key=lambda cost: cost.seconds)[REPEATS // 2]


def quantize(recipe: Path) -> None:
    model = prepare(recipe, "calibration.samples=128")
    ours = median(lambda: trtbuild("build", recipe, *ON_ARRAYS))
    row("trtbuild", ours, f"statistics {manifest()['stages']['statistics']['seconds']:.2f} s")
    row("trtbuild, nothing changed", median(lambda: trtbuild("build", recipe, *ON_ARRAYS, cold=False)))
    row("trtbuild, another algorithm", trtbuild("build", recipe, *ON_ARRAYS, "algorithm=mse", cold=False))
    row("trtbuild --help", median(lambda: timed(sys.executable, "-m", "trtbuild", "--help")))
    call = f"import trtbuild; trtbuild.build({str(recipe)!r}, {[*ON_ARRAYS, 'cache_dir=cache/api', 'output_dir=out']})"
    row("trtbuild.build()", timed(sys.executable, "-c", call))
    for tool in ("floor", "ort-minmax", "ort-entropy", "modelopt"):
        cost = (
            median(lambda tool=tool: peer(tool, model, SAMPLES))
            if tool in ("floor", "ort-minmax")
            else peer(tool, model, SAMPLES)
        )
        row(tool, cost, f"{cost.seconds / ours.seconds:.1f}x trtbuild's time")
    arrays = dict(np.load(SAMPLES))
    np.savez(
        SAMPLES, **{name: np.concatenate([np.roll(rows, k, -1) for k in range(10)]) for name, rows in arrays.items()}
    )
    row("trtbuild, 1,280 samples", trtbuild("build", recipe, *ON_ARRAYS, "calibration.samples=1280"))


def sweep(recipe: Path) -> None:
    model, counts = prepare(recipe, "calibration.samples=128"), (32, 64, 128)
    one = median(lambda: trtbuild("build", recipe, *ON_ARRAYS))
    axes = "algorithm=entropy,minmax,percentile,mse", f"calibration.samples={','.join(map(str, counts))}"
    twelve = median(lambda: trtbuild("build", recipe, "-m", *ON_ARRAYS, *axes))
    row("one build", one)
    row("12 jobs", twelve, f"{twelve.seconds / one.seconds:.1f}x one build")
    theirs = [peer("modelopt", model, SAMPLES, count).seconds for count in counts for _ in range(4)]
    row("12 runs of ModelOpt", f"{sum(theirs):.0f} s", f"{sum(theirs) / twelve.seconds:.1f}x the sweep")


def default(*recipes: Path) -> None:
    row("", "trtbuild", "ModelOpt", "ratio", "memory allowed")
    for recipe in recipes:
        model = prepare(recipe)
        ours, theirs = trtbuild("build", recipe), peer("modelopt", model, SAMPLES)
        row(
            recipe.stem,
            ours,
            theirs,
            f"{ours.seconds / theirs.seconds:.2f}",
            f"{4 * model.stat().st_size / 1e9 + 1.5:.2f} GB",
        )


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    WORK.mkdir(parents=True, exist_ok=True)
    {"quantize": quantize, "sweep": sweep, "default": default}[sys.argv[1]](
        *(Path(each).absolute() for each in sys.argv[2:])
    )

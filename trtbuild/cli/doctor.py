"""`trtbuild doctor`: what is installed, what it can do here, and the fix for what is missing."""

import importlib.util
import platform
import shlex
from argparse import Namespace
from collections.abc import Iterator

from trtbuild.cache import store
from trtbuild.cli.terminal import print_table
from trtbuild.runtime import host
from trtbuild.support import parallel
from trtbuild.support.errors import InputError
from trtbuild.support.version import VERSION

_EXTRAS = (
    ("cupy", "calibrating on a GPU", "'trtbuild[gpu]'"),
    ("cv2", "OpenCV's resizing", "opencv-python-headless"),
    ("pycocotools", "the mAP metric", "pycocotools"),
    ("torch", "exporting PyTorch models", "torch torchvision timm transformers"),
    ("submitit", "sweeps on Slurm", "hydra-submitit-launcher"),
    ("joblib", "parallel sweeps", "hydra-joblib-launcher"),
    ("optuna", "searching sweeps", "hydra-optuna-sweeper"),
)


def python_of(arguments: Namespace) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(arguments.python or ""))
    except ValueError as error:
        raise InputError(f"--python: {error}. Write the command as you would in a shell.") from None


def findings(python: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    libraries = ", ".join(f"{name} {store.version_of(name)}" for name in ("onnx", "onnxruntime", "numpy", "hydra-core"))
    yield (
        "trtbuild",
        f"{VERSION} on Python {platform.python_version()}, {parallel.usable_cores()} cores; {libraries}",
    )
    yield "Cache", str(store.Store.at(None).folder)
    gpu = host.machine(python).gpu
    no_driver = "none that has a GPU. Install NVIDIA's driver to run engines; builds need none"
    yield "Driver", f"supports CUDA {gpu.driver}" if gpu else no_driver
    yield "GPU", f"{gpu.name}, compute capability {gpu.capability}" if gpu else "none"
    for runtime, title in ((host.FULL, "TensorRT"), (host.RTX, "TensorRT-RTX")):
        if (ability := host.ability(runtime, python)) is None:
            caveat = " (it needs a GPU)" if runtime == host.FULL else ""
            yield title, f"not installed. Run `pip install {runtime}`{caveat}"
        elif ability.can_run:
            yield title, f"{ability.version}: builds engines, and runs them"
        else:
            does = "builds engines, but cannot run them" if ability.can_build else "cannot build engines"
            fix = ". Try another version of it, or the other runtime" if gpu else ""
            yield title, f"{ability.version}: {does}: {ability.obstacle}{fix}"
    for module, purpose, package in _EXTRAS:
        missing = f"not installed. For {purpose}, run `pip install {package}`"
        yield module, "installed" if importlib.util.find_spec(module) else missing


def run(arguments: Namespace) -> None:
    print_table(["", ""], findings(python_of(arguments)))

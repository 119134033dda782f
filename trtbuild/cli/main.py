"""The command line. Each verb is a module with a `run`, which is imported only when it is wanted."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from trtbuild import __version__
from trtbuild.support import streams
from trtbuild.support.errors import TrtbuildError, file_errors_explained
from trtbuild.support.secrets import hidden

_EXIT_CODES = """exit codes: 0 done; 2 bad recipe, model, data or command; 3 accuracy not reached;
4 lock or digest mismatch; 5 TensorRT or the GPU failed; 1 a fault in trtbuild"""
_PATH = {"bash": "_shtab_compgen_files", "zsh": "_files", "tcsh": "f"}  # How shells complete a path.


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="trtbuild", description="Checked, reproducible TensorRT builds from one recipe.", epilog=_EXIT_CODES
    )
    top.add_argument("--version", action="version", version=f"trtbuild {__version__}")
    verbs = top.add_subparsers(dest="verb", required=True, metavar="VERB")

    def verb(
        name: str, summary: str, *paths: str, overrides: bool = False, under: Any = verbs
    ) -> argparse.ArgumentParser:
        each: argparse.ArgumentParser = under.add_parser(name, help=summary, description=summary)
        for path in paths:
            each.add_argument(path, metavar=path.upper()).complete = _PATH  # type: ignore[attr-defined]
        if overrides:
            each.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
        return each

    build = verb("build", "build a recipe; with -m, sweep over values", "recipe", overrides=True)
    build.add_argument("-m", "--multirun", action="store_true", help="one job for each combination of a=1,2 b=x,y")
    build.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="print the composed config and stop")
    build.add_argument(
        "--resolve", action="store_true", help="accepted with --cfg, which resolves all but ${oc.env:...}"
    )
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    build.add_argument(
        "-i", "--info", nargs="?", const="all", choices=topics, help="print Hydra's information and stop"
    )

    init = verb("init", "write a commented recipe for a model", "model")
    init.add_argument("--data", help="calibration samples: a folder, a list, a table or a .npz")
    init.add_argument("--preset", help="image preprocessing: torchvision, timm, caffe, yolo, yolox or deepstream")
    init.add_argument("--preprocessor", help="a Hugging Face preprocessor_config.json, local or hf://")
    init.add_argument("--tokenizer", help="a Hugging Face tokenizer.json, local or hf://")
    init.add_argument("-o", "--output", help="the recipe to write (default: <model name>.yaml)")

    verb("check", "list every fault that shows without calibrating", "recipe", overrides=True)
    explain = verb("explain", "show each layer's precision, and where error enters", "build")
    explain.add_argument("--all", action="store_true", help="list every node, not only layers and exceptions")
    release = verb("release", "build, and write a lock file beside the recipe", "recipe", overrides=True)
    release.add_argument("--locked", action="store_true", help="rebuild from the lock; needs no calibration data")
    diff = verb(
        "diff", "what changed from one build or lock to another, and whether it is worse", "a", "b", overrides=True
    )
    diff.add_argument("--check", action="store_true", help="exit 3 if B is worse beyond doubt")
    form = diff.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print all as JSON")
    form.add_argument("--markdown", action="store_true", help="print Markdown, for a pull request")
    diff.add_argument("--all", action="store_true", help="list every range and node, not only the first")
    source = diff.add_mutually_exclusive_group()
    source.add_argument("--recipe", help="take the model and the samples from this recipe (default: B's own)")
    source.add_argument("--recorded", action="store_true", help="run nothing: compare the recorded figures")

    matrix = verb("matrix", "build many recipes with many settings", "matrix", overrides=True)
    matrix.add_argument("--list", action="store_true", help="print the jobs and stop")
    matrix.add_argument(
        "--filter", action="append", default=[], metavar="GLOB", help="only jobs whose name matches, or key=value"
    )
    matrix.add_argument("--shard", metavar="I/N", help="only the I-th of N parts, from 1")
    matrix.add_argument("--release", action="store_true", help="write a lock for each job")
    matrix.add_argument("--locked", action="store_true", help="rebuild each job from its lock")
    for each in (release, matrix):
        each.add_argument("--accept", action="store_true", help="replace a lock even with a worse build")

    verify = verb("verify", "check a build's digests, and on a GPU its engine's outputs and latency", "build")
    verify.add_argument("--require-engine", action="store_true", help="exit 5 if the engine cannot be checked here")
    verify.add_argument(
        "--engine", metavar="FILE", help="judge this engine, however it was built, and not the folder's"
    )
    table = verb("table", "read calibration tables").add_subparsers(dest="action", required=True, metavar="ACTION")
    verb("show", "list each tensor's range", under=table).add_argument("tables", nargs="+", metavar="TABLE")
    verb("diff", "rank what moved between two tables", "before", "after", under=table)
    export = verb("export", "write a build's files for another tool", "build")
    export.add_argument("format", choices=["trtexec", "triton", "deepstream"])
    export.add_argument("-o", "--output", help="the folder to write (default: BUILD/FORMAT)")
    for each in (verify, verb("doctor", "say what is installed and what it can do here")):
        each.add_argument(
            "--python", metavar="COMMAND", help="the Python that has TensorRT, such as 'ssh orin python3'"
        )

    cache = verb("cache", "list, check or trim the stage cache")
    cache.add_argument("action", nargs="?", default="list", choices=["list", "check", "trim", "clear", "dir"])
    cache.add_argument("--max-size", metavar="SIZE", help="trim: keep at most this much, such as 10G")
    cache.add_argument("--max-age", metavar="AGE", help="trim: drop what was unused for longer, such as 30d")
    cache.add_argument("--cache-dir", help="default: $TRTBUILD_CACHE_DIR, else the user's cache folder")
    verb("schema", "print the recipe's JSON Schema, for editors")
    verb("completion", "print a shell completion script").add_argument("shell", choices=list(_PATH))
    verb("examples", "copy the example recipes into a new folder", "folder")
    return top


def main(words: Sequence[str] | None = None) -> int:
    top = parser()
    arguments, rest = top.parse_known_args(words)
    # Overrides may stand on both sides of an option, as in `a=1,2 -m b=3`.
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        top.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.parser = top
    arguments.overrides = [*getattr(arguments, "overrides", []), *rest]

    from trtbuild.cli import terminal

    try:
        with terminal.reporting(), file_errors_explained():
            return int(import_module(f"trtbuild.cli.{arguments.verb}").run(arguments) or 0)
    except TrtbuildError as error:
        print(f"trtbuild: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        remedy = "Finished stages are cached, so running it again goes on from there."
        print(f"trtbuild: interrupted. {remedy}", file=sys.stderr)
        return 130


def run() -> NoReturn:
    if sys.getfilesystemencoding() == "ascii":  # Python could then open no file whose name a recipe spells in UTF-8.
        os.execve(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]], {**os.environ, "PYTHONUTF8": "1"})
    # Work is spread over threads by sample. The pools that BLAS starts at import would only spin beside them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # Imports make many objects and no garbage.
    streams.protect()
    try:
        code = main()
    except Exception:
        import traceback

        print(hidden(traceback.format_exc()), end="", file=sys.stderr)
        code = 1
    gc.freeze()  # Leaves them out of the collection at exit too.
    sys.exit(code)

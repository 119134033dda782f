"""Writing an export's files."""

from pathlib import Path

from trtbuild import store
from trtbuild.errors import InputError
from trtbuild.resolver.folder import OutputFolder
from trtbuild.workflows.deploy import opened
from trtbuild.workflows.export import deepstream, triton, trtexec
from trtbuild.workflows.export.bundle import Bundle, Export

FORMATS = {"trtexec": trtexec.export, "triton": triton.export, "deepstream": deepstream.export}


def export(build: Path, form: str, output: Path | None = None) -> tuple[Path, Export]:
    bundle = Bundle(*opened(build))
    target = (output or bundle.folder / form).absolute()
    if target.resolve() == bundle.folder.resolve():
        raise InputError(f"{target} is the build itself. Export to another folder.")
    made = FORMATS[form](bundle)
    folder = OutputFolder(target, store.Store.at(None))
    folder.publish(made.files, retire=folder.own_names())
    return target, made

"""Writing an export's files."""

from pathlib import Path

from trtbuild.cache import store
from trtbuild.deploy import deepstream, runner, triton, trtexec
from trtbuild.deploy.bundle import Bundle, Export
from trtbuild.records import currency, ledger, manifest
from trtbuild.records.folder import OutputFolder
from trtbuild.support.errors import DriftError, InputError

FORMATS = {"trtexec": trtexec.export, "triton": triton.export, "deepstream": deepstream.export}


def _made(form: str, bundle: Bundle) -> Export:
    return runner.added_to(FORMATS[form](bundle), bundle)


def export(build: Path, form: str, output: Path | None = None) -> tuple[Path, Export]:
    bundle = Bundle(*manifest.opened(build))
    if fault := currency.superseded(bundle.folder):
        raise DriftError(fault)
    target = (output or bundle.folder / form).absolute()
    if target.resolve() == bundle.folder.resolve():
        raise InputError(f"{target} is the build itself. Export to another folder.")
    made, fingerprint, cache = {form: _made(form, bundle)}, bundle.record.fingerprint, store.Store.at(None)
    folder, origin = OutputFolder(target, cache, owner=form), ledger.origin_of(target, bundle.folder)
    with folder.editing() as record:
        in_use = {owner for owner, owned in record.files.items() if any(map(folder.digest, owned))}
        if ledger.BUILD in in_use or _is_of_another_build(target, bundle.folder):
            raise InputError(f"{target} is another build's folder, and is left as it is. Export to another folder.")
        outdated = sorted(owner for owner in in_use if record.exported.get(owner) != fingerprint)
        if outdated and record.origin not in (None, origin):
            raise InputError(
                f"{target} holds the {outdated[0]} export of another build folder, and is left as it is. "
                "Export to another folder, or remove this one."
            )
        if record.origin == origin:  # Formats share files such as the graph, so all are renewed together.
            made |= {each: _made(each, bundle) for each in outdated if each != form and each in FORMATS}
        for new in made.values():
            folder.require_replaceable(folder.changed(new.files), partners=outdated if len(made) > 1 else ())
        folders = {each: OutputFolder(target, cache, owner=each) for each in made}
        for each in made.keys() & outdated:
            currency.withdraw(folders[each], record)
        record.write(target)
        for each, own in folders.items():
            own.replace(record, made[each].files, retire=list(record.files.get(each, ())))
            record.origin, record.exported[each] = origin, fingerprint
    renewed = [f"The {each} export there was of the build before, and is renewed too." for each in made if each != form]
    return target, Export(made[form].files, made[form].notes + renewed)


def _is_of_another_build(target: Path, build: Path) -> bool:
    """Whether it is such a build's folder, or the place where that build's exports go."""
    parent = target.resolve().parent
    is_beside = target.name in FORMATS and parent != build.resolve() and (parent / manifest.MANIFEST).exists()
    return is_beside or (target / manifest.MANIFEST).exists()

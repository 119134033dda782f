"""Putting a build, or the account of its failure, into its output folder."""

import dataclasses
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from trtbuild.pipeline.chain import Chain
from trtbuild.recipe import paths, privacy
from trtbuild.recipe.schema import Recipe
from trtbuild.records import currency, ledger, manifest
from trtbuild.records.folder import OutputFolder
from trtbuild.records.manifest import Manifest
from trtbuild.records.provenance import Provenance
from trtbuild.resolver import provenance
from trtbuild.resolver.attempt import Attempt, failure_message, manifest_of
from trtbuild.resolver.result import BuildResult
from trtbuild.support import progress, yamlfile
from trtbuild.support.content import File, Files
from trtbuild.support.errors import AccuracyError

_RECIPE_HEADER = "# Paths start from the folder of the recipe that was built. Complete any `.../name` and `???`.\n"
_OWN_FILES = (
    manifest.MODEL, f"{manifest.MODEL}.data", manifest.ENGINE, manifest.TABLE, manifest.TIMING_CACHE, manifest.SAMPLES,
    manifest.FAILURE, manifest.FAILURE_REPORT,
)  # fmt: skip


def folder_of(recipe: Recipe) -> Path:
    return Path(recipe.output_dir or Path("outputs", recipe.name)).absolute()


class Publisher:
    def __init__(self, chain: Chain, recipe_file: Path | None) -> None:
        self._chain, self._recipe, self._file = chain, chain.recipe, recipe_file
        self._context = chain.source.file.context
        self._path = folder_of(self._recipe)
        is_own_copy = recipe_file and recipe_file.resolve() == (self._path / manifest.RECIPE).resolve()
        self._origin = None if is_own_copy else recipe_file

    @cached_property
    def _folder(self) -> OutputFolder:
        others = (Path(each) for each in (self._file, self._recipe.calibration.table) if each)
        return OutputFolder(self._path, self._context.store, [*self._chain.source.paths, *others])

    @cached_property
    def _recipe_text(self) -> bytes:
        return (_RECIPE_HEADER + yamlfile.dump(privacy.portable(self._recipe, paths.literal))).encode()

    def _require_own(self, folder: OutputFolder) -> None:
        if self._origin and not self._recipe.output_dir:
            folder.require_free_for(self._origin)

    def begin(self) -> None:
        """It reads no model, since that may fail."""
        self._require_own(folder := OutputFolder(self._path, self._context.store))
        currency.begin(folder)

    def require_room(self) -> None:
        names, copy = [manifest.MODEL, manifest.MANIFEST, manifest.REPORT], self._path / manifest.RECIPE
        names += [manifest.ENGINE] if self._recipe.target.engine else []
        names += [] if copy.is_file() and copy.read_bytes() == self._recipe_text else [manifest.RECIPE]
        self._require_own(self._folder)
        self._folder.require_replaceable(names)

    def unless_failed(self, attempt: Attempt) -> Attempt:
        """If it failed, leave what `explain` needs beside any earlier good build, and raise."""
        if not attempt.failure:
            return attempt
        record = manifest_of(attempt, self._chain)
        message = failure_message(record, attempt.recipe, *attempt.failure)
        record = dataclasses.replace(record, failure=message)
        page = self._chain.report(attempt.stages, attempt.candidate, record).value
        self._write({manifest.FAILURE_REPORT: page, manifest.FAILURE: File.of(record.to_json())})
        raise AccuracyError(f"{message}\n`trtbuild explain {self._path}` shows more, with overrides to paste.")

    def contents(self, attempt: Attempt) -> tuple[Manifest, Files]:
        """The manifest, and the files that it lists. The page is made before it has times, so that pages repeat."""
        chain, stages, record = self._chain, attempt.stages, manifest_of(attempt, self._chain)
        contents = attempt.written.files | (attempt.built.files if attempt.built else {})
        contents[manifest.RECIPE] = File.of(self._recipe_text)
        if attempt.built and self._recipe.validation.keep_samples and stages.data.validation:
            contents[manifest.SAMPLES] = chain.kept_samples(stages).value
        contents |= chain.libraries.published()
        contents[manifest.REPORT] = chain.report(stages, attempt.candidate, record).value
        artifacts = {name: file.sha256 for name, file in contents.items()}
        return dataclasses.replace(record, artifacts=artifacts, stages=dict(self._context.records)), contents

    def publish(
        self, attempt: Attempt, notes: Collection[str] = (), made_from: Provenance | None = None
    ) -> BuildResult:
        """`made_from` is a lock's."""
        made_from = made_from or provenance.of(self._chain, attempt.stages)
        record, contents = self.contents(attempt)
        record = dataclasses.replace(record, notes=[*record.notes, *notes], provenance=made_from)
        libraries = [name for name in self._folder.own_names() if name.startswith("plugins/")]
        self._write({**contents, manifest.MANIFEST: File.of(record.to_json())}, [*_OWN_FILES, *libraries])
        for note in currency.withdraw_exports(self._path, record, self._context.store):
            progress.log.warning(note)
        return BuildResult(self._path, record)

    def _write(self, contents: Files, retire: Collection[str] = ()) -> None:
        self._context.sources.require_unchanged()
        with self._folder.editing() as record:
            self._require_own(self._folder)
            self._folder.replace(record, contents, retire)
            if self._origin:
                record.origin = ledger.origin_of(self._path, self._origin)
            if manifest.RECIPE in contents and (home := self._recipe.wording.home):
                record.home = ledger.way_home(self._path, home)
        currency.finish(self._path)

"""`trtbuild matrix`: many recipes times many settings, from one file."""

import fnmatch
import glob
import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any
from xml.etree import ElementTree

from trtbuild.cache import store
from trtbuild.recipe import paths
from trtbuild.recipe.compose import Composer, as_words, parse_override
from trtbuild.recipe.schema import Recipe
from trtbuild.recipe.section import OneOrMore, Section, about, section
from trtbuild.recipe.validate import holds_text, validated
from trtbuild.records.folder import OutputFolder
from trtbuild.report import diffs
from trtbuild.report.summary import JobResult
from trtbuild.support import files, yamlfile
from trtbuild.support.errors import InputError, file_errors_explained, nearest
from trtbuild.support.markdown import table, text
from trtbuild.sweeps import jobs
from trtbuild.sweeps.jobs import GroupResult, Job
from trtbuild.sweeps.launchers import Launcher, is_for_hydra

RECIPE = "recipe"
JUNIT, MARKDOWN = "junit.xml", "summary.md"
_ALIASES = {"precision": "precision.default"}

Cell = dict[str, Any]  # One job's recipe and settings.


class MatrixFile(Section):
    name: str | None = about("Default: the file's stem.", None)
    recipes: Annotated[list[str], OneOrMore] = section("Recipe files or globs, relative to this file.", list)
    axes: dict[str, Annotated[list[Any], OneOrMore]] = section("Any recipe key to its values.", dict)
    overrides: dict[str, Any] = section("Keys that every job gets.", dict)
    exclude: list[dict[str, Any]] = section("Drop the jobs that match all of an entry's keys.", list)
    include: list[dict[str, Any]] = section("Add keys to the jobs that match an entry's axes, or else add a job.", list)
    output_dir: str | None = about("Default: `outputs/<name>`.", None)


@dataclass(frozen=True)
class Matrix:
    name: str
    top: Path
    jobs: list[Job]
    words: list[str]
    file: Path
    is_top_chosen: bool  # Otherwise the folder is named after the matrix.

    @classmethod
    def read(
        cls,
        file: Path,
        overrides: Sequence[str] = (),
        release: bool = False,
        locked: bool = False,
        accept: bool = False,
    ) -> "Matrix":
        file = files.local_file(str(file.absolute()), "The matrix")
        spec = validated(MatrixFile, yamlfile.read(file, is_text=_holds_text), file)
        given = {parse_override(word).key_or_group: word for word in overrides}
        name = spec.name or file.stem
        top = file.parent / spec.output_dir if spec.output_dir else Path("outputs", name)
        is_top_chosen = bool(spec.output_dir) or "output_dir" in given
        top = Path(str(parse_override(given.pop("output_dir")).value()) if "output_dir" in given else top).absolute()
        words = [word for word in given.values() if not is_for_hydra(word)]
        cells, found = _cells(spec, file), {}
        stems = [recipe.stem for recipe in {cell[RECIPE] for cell in cells}]
        for cell in cells:
            recipe, settings = cell[RECIPE], {key: value for key, value in cell.items() if key != RECIPE}
            label = (
                recipe.stem if stems.count(recipe.stem) == 1 else os.path.relpath(recipe.with_suffix(""), file.parent)
            )
            job_name = jobs.folder_name([label, *as_words(settings)])
            own, shared = (as_words(_located(each, file.parent)) for each in (settings, spec.overrides))
            lock = file.with_suffix(".locks") / f"{job_name}.lock" if release or locked else None
            found[job_name] = Job(job_name, recipe, own, [*shared, *own, *words], top, Path.cwd(), lock, locked, accept)
        if not found:
            raise InputError(f"{file} has no jobs. List `recipes`, and check `exclude`.")
        return cls(name, top, list(found.values()), list(overrides), file, is_top_chosen)

    def select(self, filters: Sequence[str] = (), shard: str | None = None) -> "Matrix":
        """A filter is a glob over job names or recipe names, or `key=glob`. A job must pass all."""
        chosen = [job for job in self.jobs if all(_passes(job, each) for each in filters)]
        if not chosen:
            raise InputError(
                f"No job passes {' and '.join(filters)}.{nearest(filters[0], (job.name for job in self.jobs))}"
            )
        if shard:
            parts = re.fullmatch(r"(\d+)/(\d+)", shard)
            if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
                raise InputError(f"--shard {shard}: write I/N, with I from 1 to N, as in 2/8.")
            chosen = chosen[int(parts[1]) - 1 :: int(parts[2])]
        return replace(self, jobs=chosen)

    def run(self) -> GroupResult:
        with file_errors_explained():
            cache = next(
                (str(each.value()) for each in map(parse_override, self.words) if each.key_or_group == "cache_dir"),
                None,
            )
            folder = OutputFolder(self.top, store.Store.at(cache))
            if not self.is_top_chosen:
                folder.require_free_for(self.file)
            folder.require_replaceable([*jobs.SUMMARY_FILES, JUNIT, MARKDOWN])
            launch = None
            if any(map(is_for_hydra, self.words)):
                launch = Launcher(Composer(paths.shipped("conf") / "groups.yaml"), self.words, self.top).launch
            group = GroupResult.of(self.top, jobs.run_all(self.jobs, launch))
            shown = jobs.portable(group.jobs)
            more = {JUNIT: _junit(self.name, shown), MARKDOWN: _markdown(self.name, shown)}
            jobs.publish(folder, self.file, self.name, shown, more)
            return group


def _holds_text(keys: tuple[str, ...]) -> bool:
    """Below the file's own keys stand a recipe's, joined by dots."""
    inner = [part for key in keys[1:] if key != "*" for part in key.split(".")]
    return holds_text(MatrixFile, keys) or inner == [RECIPE] or holds_text(Recipe, inner)


def _cells(spec: MatrixFile, file: Path) -> list[Cell]:
    def spelled_out(entry: Mapping[str, Any]) -> Cell:
        return {key if isinstance(value, dict) else _ALIASES.get(key, key): value for key, value in entry.items()}

    def expanded(pattern: str) -> list[Path]:
        matches = [] if (file.parent / pattern).is_file() else sorted(glob.glob(pattern, root_dir=file.parent))  # noqa: PTH207
        return [path for each in matches or [pattern] if (path := Path(os.path.normpath(file.parent / each))) != file]

    axes = {RECIPE: [path for pattern in spec.recipes for path in expanded(pattern)], **spelled_out(spec.axes)}
    jobs.require_few_enough(math.prod(map(len, axes.values())) + len(spec.include))
    cells = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]

    def matches(cell: Cell, entry: Cell) -> bool:
        has_stem = entry.get(RECIPE, cell[RECIPE].stem) == cell[RECIPE].stem
        recipes = [cell[RECIPE]] if has_stem else expanded(str(entry[RECIPE]))
        return cell[RECIPE] in recipes and all(
            cell[key] == value for key, value in entry.items() if key in axes and key != RECIPE
        )

    for index, entry in enumerate(map(spelled_out, spec.exclude)):
        for key in entry.keys() - axes.keys():
            raise InputError(f"{file}: exclude[{index}]: {key!r} is not an axis.{nearest(key, axes)}")
        if not any(matches(cell, entry) for cell in cells):
            raise InputError(f"{file}: exclude[{index}] matches no job. Check its values, or remove it.")
    cells = [cell for cell in cells if not any(matches(cell, spelled_out(entry)) for entry in spec.exclude)]
    added = []
    for entry in map(spelled_out, spec.include):
        matched = [cell for cell in cells if matches(cell, entry)]
        for cell in matched:
            cell.update({key: value for key, value in entry.items() if key not in axes})
        if not matched:
            named = [path for path in axes[RECIPE] if entry.get(RECIPE, path.stem) == path.stem]
            added += [{**entry, RECIPE: path} for path in named or expanded(str(entry.get(RECIPE)))]
    return cells + added


def _located(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """With paths made absolute: those in a matrix are relative to it."""

    def absolute(location: str) -> str:
        return location if paths.is_not_a_path(location) else os.path.normpath(folder / location)

    return {key: paths.map_paths(value, absolute, tuple(key.split("."))) for key, value in settings.items()}


def _passes(job: Job, pattern: str) -> bool:
    key, is_setting, value = pattern.partition("=")
    if is_setting and key == RECIPE:
        return fnmatch.fnmatchcase(job.recipe.stem, value.removesuffix(".yaml"))
    wanted = f"{_ALIASES.get(key, key)}={value}" if is_setting else pattern
    return any(fnmatch.fnmatchcase(text, wanted) for text in (job.name, job.recipe.stem, *job.overrides))


def _junit(name: str, results: Sequence[JobResult]) -> bytes:
    def legal(text: str) -> str:
        return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]", "?", text)

    counts = {"tests": str(len(results)), "failures": str(sum(bool(each.exit_code) for each in results))}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name=legal(name))
    for each in results:
        case = ElementTree.SubElement(
            suite, "testcase", name=each.name, classname=legal(each.recipe), time=str(each.seconds)
        )
        if each.exit_code:
            error = legal(each.error or "")
            ElementTree.SubElement(
                case, "failure", type=f"exit {each.exit_code}", message=error.partition("\n")[0]
            ).text = error
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _markdown(name: str, results: Sequence[JobResult]) -> bytes:
    def row(job: JobResult) -> list[str]:
        outcome = f"**exit {job.exit_code}**: {text((job.error or '')[:300])}" if job.exit_code else "built"
        share = "" if job.int8_share is None else f"{job.int8_share:.0%}"
        return [text(job.name), outcome, "" if job.sqnr_db is None else str(job.sqnr_db), share]

    ordered = sorted(results, key=lambda each: not each.exit_code)
    lines = [f"## {text(name)}: {sum(not each.exit_code for each in results)} of {len(results)} jobs built", ""]
    lines += [*table(["job", "result", ">SQNR (dB)", ">INT8"], map(row, ordered)), ""]
    lines += [diffs.as_markdown(each.diff) for each in ordered if each.diff and not each.diff.same_graph]
    return "\n".join(lines).encode(errors="replace")

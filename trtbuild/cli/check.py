"""`trtbuild check`: every fault that shows without calibrating. It runs no code that a recipe names."""

import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trtbuild.data.samples import Sample
from trtbuild.recipe.compose import Composer
from trtbuild.resolver import preflight
from trtbuild.resolver.resolve import Resolver
from trtbuild.support import files, parallel
from trtbuild.support.errors import (
    TrtbuildError,
    file_errors_explained,
    raise_all,
)
from trtbuild.support.usercode import CALLABLE


@dataclass
class Findings:
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def passes(self, step: Callable[[], object]) -> bool:
        try:
            with file_errors_explained():
                step()
        except TrtbuildError as error:
            self.faults += [fault for fault in error.faults if fault not in self.faults]
            return False
        return True


def check(file: Path, overrides: Sequence[str] = ()) -> Findings:
    composer, found = Composer(file), Findings()
    recipe, found.faults = composer.salvaged(overrides)
    if recipe is not None:
        in_schema = len(found.faults)
        if recipe.target.python:
            found.notes.append("target.python is a command, which `check` does not run: `doctor --python` tries it.")
            here = recipe.target.model_copy(update={"python": None, "engine": False})
            recipe = recipe.model_copy(update={"target": here})
        _check(Resolver(recipe, composer.file), found)
        found.faults[in_schema:] = [f"{file}: {fault}" for fault in found.faults[in_schema:]]
    return found


def _check(resolver: Resolver, found: Findings) -> None:
    recipe, chain = resolver.recipe, resolver.chain
    found.faults += preflight.target_faults(recipe)
    sources = {"calibration.data": recipe.calibration.data, "validation.data": recipe.validation.data}
    named = {**sources, **recipe.model.callables, "validation.metric": recipe.validation.metric}
    named |= {f"plugins.{op}.reference": plugin.reference for op, plugin in recipe.plugins.items()}
    code = {key: name for key, name in named.items() if name and CALLABLE.fullmatch(name)}
    for key, name in code.items():
        found.passes(lambda: resolver.context.code.files(name, key))  # noqa: B023 (called at once)
        found.notes.append(f"{key} names code, which `check` does not run: only a build can check what it gives.")
    paths = {key: each for key, each in sources.items() if each and key not in code and not Path(each).is_dir()}
    paths |= {f"plugins.{op}.library": plugin.library for op, plugin in recipe.plugins.items() if plugin.library}
    paths |= {"calibration.table": recipe.calibration.table} if recipe.calibration.table else {}
    for key, location in paths.items():
        found.passes(lambda: files.local_file(location, key))  # noqa: B023
    if recipe.target.engine:
        found.passes(lambda: chain.tensorrt.toolchain)
    edits_run_code = recipe.model.edits and any(plugin.reference for plugin in recipe.plugins.values())
    if recipe.model.callables or edits_run_code or not found.passes(lambda: chain.source.interface):
        found.faults += preflight.data_faults(recipe, carries_qdq=False)
        return
    interface = chain.source.interface
    found.faults += preflight.data_faults(recipe, interface.carries_qdq) + preflight.model_faults(recipe, interface)
    found.passes(resolver.publisher.require_room)
    if interface.custom_ops.keys() <= recipe.plugins.keys():
        found.passes(lambda: preflight.require_runnable(chain))
        found.passes(lambda: preflight.require_buildable(chain))
        constraints, needs = chain.needs(recipe.in_each_precision()[0].precision)
        found.passes(lambda: (constraints.pins, needs.value))
    if code.keys().isdisjoint(sources) and found.passes(lambda: resolver.data):
        found.notes += resolver.data.notes
        _check_samples(resolver, found)


def _check_samples(resolver: Resolver, found: Findings) -> None:
    def faults_of(sample: Sample) -> list[str]:
        own = Findings()
        own.passes(sample.load)
        return own.faults

    samples = [*resolver.data.calibration.samples, *resolver.data.validation.samples]
    each_one = parallel.ordered_map(faults_of, samples, resolver.context.workers, "Reading samples")
    faults = [fault for each in each_one for fault in each]
    found.faults += [*faults[:10], f"{len(faults) - 10} more samples have faults."] if len(faults) > 10 else faults
    if not faults:
        found.passes(lambda: resolver.stages(resolver.data, "cpu").gate.scorer.labels)
    if not found.faults and not resolver.chain.source.plugins:
        found.passes(lambda: resolver.chain.samples_check(resolver.data).value)


def run(arguments: Namespace) -> None:
    found = check(Path(arguments.recipe), arguments.overrides)
    for note in found.notes:
        print(note, file=sys.stderr)
    raise_all(found.faults)
    print(f"{arguments.recipe}: no faults found.")

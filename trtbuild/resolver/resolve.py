"""One build, from a recipe to a published folder."""

import os
from functools import cached_property
from pathlib import Path

from trtbuild.data.samples import Data
from trtbuild.pipeline import data
from trtbuild.pipeline.bundles import DataStages
from trtbuild.pipeline.chain import Chain
from trtbuild.pipeline.devices import Devices
from trtbuild.pipeline.edited_file import EditedFile
from trtbuild.pipeline.fetching import Fetched
from trtbuild.pipeline.onnx_file import OnnxFile
from trtbuild.pipeline.stage import Context
from trtbuild.recipe.compose import Composer, Overrides, as_words
from trtbuild.recipe.schema import Recipe
from trtbuild.resolver import preflight
from trtbuild.resolver.attempt import Attempt
from trtbuild.resolver.publishing import Publisher
from trtbuild.resolver.result import BuildResult
from trtbuild.resolver.settling import Settler
from trtbuild.runtime import host
from trtbuild.support.errors import PassFailed, file_errors_explained, raise_all


def build(recipe: str | os.PathLike[str], overrides: Overrides = ()) -> BuildResult:
    """Build `recipe`, as `trtbuild build` does.

    `overrides` are Hydra's, such as `["algorithm=entropy"]`, or a mapping such as `{"calibration.samples": 64}`.
    Raises a TrtbuildError, whose `exit_code` is that of the command.
    """
    with file_errors_explained():
        composer = Composer(Path(recipe))
        return Resolver(composer.recipe(as_words(overrides)), composer.file).run()


class Resolver:
    """`verbatim`, `timings` and `built_by`, the name of the runtime that built it, are a lock's."""

    def __init__(
        self,
        recipe: Recipe,
        file: Path | None = None,
        fetched: Fetched | None = None,
        verbatim: bool = False,
        timings: bytes = b"",
        built_by: str = "",
    ) -> None:
        self.fetched = fetched = fetched or Fetched()
        self.recipe, self.commits = fetched.pinned(recipe)
        self.context = Context(self.recipe, fetched.spills)
        self._built_by, model = built_by, OnnxFile(self.context, self.recipe.model, verbatim, fetched.exports)
        model = EditedFile(model, self.recipe, self._is_for_rtx) if self.recipe.model.edits else model
        self.chain = Chain(self.recipe, model, timings)
        self.publisher = Publisher(self.chain, file)

    def _is_for_rtx(self) -> bool:
        """It does not ask the chain, whose toolchain is checked against the edited model."""
        target, store = self.recipe.target, self.context.store
        runtime = self._built_by or (host.toolchain(target, (), store).name if target.engine else "")
        return target.runtime == "rtx" or runtime == host.RTX

    @cached_property
    def data(self) -> Data:
        return data.choose(self.chain.source, self.recipe)

    def stages(self, chosen: Data, device: str, gpu_failure: str = "") -> DataStages:
        return self.chain.on(chosen, Devices(self.chain.cpu, self.chain.gpu, device, gpu_failure))

    def check(self, needs_data: bool = True) -> None:
        """Begin a build, and raise for what is wrong with the recipe, the model or the output folder. Runs no model."""
        recipe, chain, first = self.recipe, self.chain, self.recipe.in_each_precision()[0]
        self.publisher.begin()
        raise_all(preflight.target_faults(recipe))
        interface = chain.source.own_interface.value
        data_faults = preflight.data_faults(first, interface.carries_qdq) if needs_data else []
        raise_all(preflight.model_faults(recipe, interface) + data_faults)
        if needs_data:
            preflight.require_runnable(chain)
            preflight.require_buildable(chain)
            _ = self.data, chain.needs(first.precision)[1].value
        _ = preflight.reference_files(chain), chain.libraries.key, recipe.target.engine and chain.tensorrt.toolchain
        if needs_data and recipe.recovery.objective == "latency":
            preflight.require_timing(chain, self.data)
        self.publisher.require_room()

    def settle(self) -> Attempt:
        """If the GPU fails at a pass, all is done again on the CPU."""
        device = self.recipe.calibration.device
        try:
            attempt = Settler(self.chain, self.stages(self.data, device)).settle()
        except PassFailed as error:
            attempt = Settler(self.chain, self.stages(self.data, device, str(error))).settle()
        return self.publisher.unless_failed(attempt)

    def run(self) -> BuildResult:
        self.check()
        return self.publisher.publish(self.settle())

"""Digests of all that a build reads, for its manifest and its lock."""

from pathlib import Path

from trtbuild.cache import store
from trtbuild.data.samples import Data
from trtbuild.pipeline.bundles import DataStages
from trtbuild.pipeline.chain import Chain
from trtbuild.pipeline.onnx_file import digest_without_annotations
from trtbuild.records.provenance import Provenance, Samples
from trtbuild.resolver import preflight
from trtbuild.support import files, usercode
from trtbuild.support.usercode import CALLABLE
from trtbuild.support.version import VERSION

_LIBRARIES = ("numpy", "onnx", "onnxruntime", "numba", "pillow")


def code_files(chain: Chain) -> dict[str, Path]:
    """The files of plugins and of the user's code, as far as they are here."""
    recipe, code, found = chain.recipe, chain.source.file.context.code, dict[str, Path]()
    for op, library in chain.libraries.files.items():
        found |= {f"plugin {op} library {name}": path for name, path in library.items()}
    makers = {n: path for key, name in recipe.model.callables.items() for n, path in code.files(name, key).items()}
    found |= {f"code {name}": path for name, path in (preflight.reference_files(chain) | makers).items()}
    for name in (recipe.calibration.data, recipe.validation.data, recipe.validation.metric):
        if name and CALLABLE.fullmatch(name) and code.exists(name):
            found |= {f"data code {module}": path for module, path in code.files(name, name).items()}
    return found


def model_digests(chain: Chain) -> dict[str, str]:
    source, file = chain.source, chain.source.file.unedited
    found = {name if name == "model" else f"model data {name}": digest for name, digest in source.digests.items()}
    return found if file.verbatim else found | {"model": chain.stage("digest", digest_without_annotations, file).value}


def digests(chain: Chain, stages: DataStages, downloads: bool = True) -> dict[str, str]:
    """Of all that a build reads but its samples, as far as it is here."""
    recipe, found = chain.recipe, model_digests(chain)
    found |= {name: usercode.digest_of_source(path) for name, path in code_files(chain).items()}
    for key, location in (
        ("table", recipe.calibration.table),
        ("tokenizer", recipe.tokenizer and recipe.tokenizer.path),
    ):
        if location and (Path(location).is_file() or (downloads and location.startswith(files.HUB))):
            found[key] = files.sha256_of(["".join(files.read_text(files.local_file(location, key)).split()).encode()])
    labels = stages.gate.scorer.label_digest
    return found | ({"labels": labels} if labels else {})


def sample_digests(data: Data) -> dict[str, list[str]]:
    sets = {"calibration": data.calibration, "validation": data.validation}
    return {role: sorted(sample.digest for sample in each.samples) for role, each in sets.items()}


def versions() -> dict[str, str]:
    return {"trtbuild": VERSION, **{name: str(store.version_of(name)) for name in _LIBRARIES}}


def of(chain: Chain, stages: DataStages) -> Provenance:
    samples = {role: Samples.of(each) for role, each in sample_digests(stages.data).items()}
    return Provenance(digests(chain, stages), samples, versions())

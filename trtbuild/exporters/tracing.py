"""Writing a PyTorch model as ONNX, and refusing a file that does not compute what the model does."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from trtbuild.cache import store
from trtbuild.exporters.loading import library
from trtbuild.support import files
from trtbuild.support.errors import InputError, TrtbuildError, listed

Tensors = dict[str, Any]
Axes = Mapping[str, Mapping[int, str]]
Run = Callable[[Mapping[str, Any]], Tensors]
Trial = Callable[[Run], Iterable[tuple[str, Any, Any]]]  # Gives an output's name, PyTorch's values and the file's.

_OPSET = 17
_MOST_ERROR = 1e-3  # Of an output's size. FP32 in another order differs by about 1e-6.


def as_module(model: Any, forward: Callable[..., Any]) -> Any:
    """`forward`, which calls `model` and takes tensors by position."""

    class FirstOutput(library("torch").nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            return forward(*inputs)

    return FirstOutput()


def export(module: Any, path: str, inputs: Tensors, input_axes: Axes, outputs: Axes, trial: Trial) -> None:
    """Trace `module` on `inputs`. `trial` should run other shapes, since tracing may take a size for a constant."""
    torch = library("torch")
    with warnings.catch_warnings(action="ignore"):
        _require_trained(module.eval(), inputs)
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={**input_axes, **outputs},
            opset_version=_OPSET,
            dynamo=False,
        )
        # An exporter runs for every command, so a file that has passed is remembered.
        home, key = store.Store.at(None), store.key_of(xxhash.xxh3_128_hexdigest(files.mapped(Path(path))))
        if home.has("exported", key):
            return
        try:
            with torch.no_grad():
                _require_alike(trial(_runner(path)))
        except TrtbuildError:
            Path(path).unlink()
            raise
        with suppress(OSError):
            home.put("exported", key, bool, True)


def _require_trained(module: Any, inputs: Tensors) -> None:
    """See `loading.pretrained`."""
    torch = library("torch")
    with torch.no_grad():
        if not (lacking := [name for name, each in module.named_parameters() if each.flatten()[:1].isnan().any()]):
            return
        outputs = module(*inputs.values())
    if any(each.isnan().any() for each in (outputs if isinstance(outputs, tuple) else [outputs])):
        raise InputError(
            f"model.export: the checkpoint has no trained values for {listed(lacking, 4)}, so the output would be "
            "random. Name a model that was trained for this task, or give the `task` that it was trained for."
        )


def _runner(path: str) -> Run:
    import onnxruntime

    torch, options = library("torch"), onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def run(feed: Mapping[str, Any]) -> Tensors:
        arrays = {each.name: feed[each.name].numpy() for each in session.get_inputs()}
        try:
            results = session.run(None, arrays)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise _mismatch(f"fails on other shapes than it was traced with ({' '.join(str(error).split())})") from None
        return {each.name: torch.from_numpy(value) for each, value in zip(session.get_outputs(), results, strict=True)}

    return run


def _require_alike(results: Iterable[tuple[str, Any, Any]]) -> None:
    for name, truth, got in results:
        if truth.shape != got.shape:
            raise _mismatch(f"gives {name!r} the shape {list(got.shape)}, and PyTorch {list(truth.shape)}")
        error = float((got - truth).norm()) / max(float(truth.norm()), 1e-30)
        if not error <= _MOST_ERROR:
            raise _mismatch(f"gives {name!r} values that are {error:.1%} from PyTorch's")


def _mismatch(fault: str) -> InputError:
    return InputError(
        f"model.export: the exported model {fault}. Tracing does not capture this model: export it another way, "
        "such as with `torch.onnx.export(..., dynamo=True)`, and give the file as model.path."
    )

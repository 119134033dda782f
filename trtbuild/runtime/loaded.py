"""An engine that is loaded in a session."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from trtbuild.runtime import tensors
from trtbuild.runtime.worker import Session

_SOURCE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\[|$)")
_JOINTS = re.compile(r"PWN\(|\)+(?=$|, | \+ )|, | \+ | \|\| ")  # TensorRT 8 names a fused layer after its parts.
_ADDED = re.compile(r"/(dequantize|int8|int8_dequantized|fp16|fp32)_*$|^\(Unnamed|/int8 ")


class Loaded:
    """With `trusted`, the plan may run code of its own."""

    def __init__(self, session: Session, plan: Any, name: str = "", trusted: bool = True) -> None:
        self._session, self._name = session, name
        ports = session.ask("load", name=name, plan=plan, trusted=trusted)
        self.inputs: dict[str, str] = {each: ports["dtypes"][each] for each in ports["inputs"]}  # To their types.
        self.outputs: list[str] = ports["outputs"]

    def run(self, feed: Mapping[str, np.ndarray], profile: int | None = None) -> dict[str, np.ndarray]:
        given = tensors.for_engine(feed, self.inputs)
        return tensors.arrays_of(self._session.ask("run", name=self._name, feed=given, profile=profile))

    def latency(self, with_copies: bool = False) -> dict[str, Any]:
        """On the feed that it ran last."""
        return dict(self._session.ask("latency", name=self._name, with_copies=with_copies))

    def layers(self) -> list[dict[str, Any]]:
        return list(self._session.ask("layers", name=self._name))

    def unload(self) -> None:
        self._session.ask("unload", name=self._name)


def times_by_node(layers: list[dict[str, Any]]) -> dict[str, float]:
    """Each layer's time, shared among the ONNX nodes that were fused into it."""
    times: dict[str, float] = defaultdict(float)
    for layer in layers:
        name, nodes = layer["Name"], _SOURCE.findall(layer.get("Metadata", ""))
        if not nodes and layer.get("LayerType") not in ("Reformat", "NoOp"):
            nodes = [each for each in _JOINTS.split(name) if each and not _ADDED.search(each)]
        for node in (nodes := list(dict.fromkeys(nodes or [name]))):
            times[node] += layer["ms"] / len(nodes)
    return dict(times)

"""Guessing from names and types which outputs feed which inputs, for `init` to write."""

import re
from typing import Any

from trtbuild.data.state import are_alike
from trtbuild.records.interface import Interface, Port

_DIRECTIONS = re.compile(r"past_key_values|(?<![a-z])(past|present|prev(ious)?|next|new|old|(in|out)(put)?)(?![a-z])")
_ENDINGS = {("", "n"), ("0", "n"), ("i", "o"), ("", "")}  # As in state and stateN, h0 and hn, r1i and r1o.
_UNKNOWN = "???"
_BATCH, _TOKENS, _PAST = (1, 1, 8), (1, 1, 128), (0, 128, 384)  # The min, opt and max that are suggested.


def _are_namesakes(port: str, output: str) -> bool:
    given, made = (re.sub(r"[\W_]", "", _DIRECTIONS.sub("", name.lower())) for name in (port, output))
    return any(
        given.endswith(one) and made.endswith(other) and given.removesuffix(one) == made.removesuffix(other)
        for one, other in _ENDINGS
    )


def pairs_in(interface: Interface) -> dict[str, str]:
    """Input to output. The first input is taken to be data, whatever its name."""
    found: dict[str, str] = {}
    for port in interface.inputs[1:]:
        alike = (each for each in interface.outputs if are_alike(port, each) and each.name not in found.values())
        if output := next((each.name for each in alike if _are_namesakes(port.name, each.name)), None):
            found[port.name] = output
    return found


def entries_for(interface: Interface) -> dict[str, tuple[list[str], dict[str, Any]]]:
    """By key of a recipe's `inputs`: the inputs that it covers, and its content. For states and a decoder's tokens."""
    pairs, ports = pairs_in(interface), {port.name: port for port in interface.inputs}
    cache = [name for name in pairs if name.startswith("past")]
    entries = {name: ([name], {"state_of": pairs[name], **_shape(ports[name], name in cache)}) for name in pairs}
    heads = {(name.partition(".")[0], pairs[name].partition(".")[0]) for name in cache}
    if len(heads) == 1 and len({str(ports[name]) for name in cache}) == 1:
        ((given, made),) = heads
        covered = [name for name in ports if name.startswith(f"{given}.")]
        if covered == cache and all(pairs[name] == name.replace(given, made, 1) for name in cache):
            whole = {f"{given}.*": (cache, entries[cache[0]][1] | {"state_of": f"{made}.*"})}
            entries = {name: each for name, each in entries.items() if name not in cache} | whole
    totals = [past + tokens for past, tokens in zip(_PAST, _TOKENS, strict=True)]
    for name, lengths in (("input_ids", _TOKENS), ("position_ids", _TOKENS), ("attention_mask", totals)):
        if cache and name in ports:
            entries[name] = [name], _ranges(ports[name], [_BATCH, lengths])
    return entries


def _shape(port: Port, is_cache: bool) -> dict[str, Any]:
    dynamic = [dim for dim in port.shape or () if isinstance(dim, str)]
    if is_cache and len(dynamic) < 2:
        return _ranges(port, [_PAST] * len(port.shape or ()))
    first = next((axis for axis, dim in enumerate(port.shape or ()) if isinstance(dim, str)), 0)
    other = _PAST if is_cache and len(dynamic) == 2 else [_UNKNOWN] * 3
    return _ranges(port, [_BATCH if axis == first else other for axis in range(len(port.shape or ()))])


def _ranges(port: Port, suggested: list[Any]) -> dict[str, Any]:
    """`suggested` has three sizes for each axis, which count where it is dynamic."""
    if not port.is_dynamic:
        return {}
    axes = [
        [dim] * 3 if isinstance(dim, int) else sizes for dim, sizes in zip(port.shape or (), suggested, strict=False)
    ]
    return {"shape": {key: [each[at] for each in axes] or _UNKNOWN for at, key in enumerate(("min", "opt", "max"))}}

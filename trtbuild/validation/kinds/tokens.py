"""Scores over a vocabulary at each place of a text. What all scores of a place have in common is no signal."""

from collections.abc import Iterator

import numpy as np

from trtbuild.data.text import is_text, text_input
from trtbuild.records.interface import Feed
from trtbuild.records.roles import Role
from trtbuild.validation.evidence import Evidence
from trtbuild.validation.measure import Loss, Measure, beyond_doubt

MOST_DIVERGENCE = 0.025  # In nats. Perplexity rises by about this share.
MOST_CHANGED = 0.15
NOISE_OF_4_BITS = 2  # No rounding to 4 bits keeps to those limits, so such a build may have this many times the noise.
_LEAST_VOCABULARY = 100
_TABLE_PADDING = 256  # A vocabulary is often rounded up on one side only.
_SHOWN = 24


def recognise(evidence: Evidence, names: list[str]) -> Iterator[Role]:
    for name in names:
        values = evidence.first(name)
        suits = values.dtype.kind == "f" and values.ndim > 1 and name not in evidence.unordered
        if suits and evidence.is_meant(name, "tokens", _seems_so):
            yield Role("tokens", [name], input=text_input(evidence.feeds[0]))


def _seems_so(evidence: Evidence, name: str) -> bool:
    shape = evidence.first(name).shape
    if len(shape) > 3 or (size := shape[-1]) < _LEAST_VOCABULARY:
        return False
    slack = _TABLE_PADDING if size > 16 * _TABLE_PADDING else 0
    # Tables of positions are about as long as hidden states are wide, but are never the longest.
    is_vocabulary = abs(size - max(evidence.vocabularies, default=0)) <= slack
    is_product = evidence.last_ops.get(name) in ("MatMul", "Gemm", "Add", "Mul", "Div", "Softmax", "LogSoftmax")
    is_scores = evidence.last_ops.get(name) in ("Softmax", "LogSoftmax") or evidence.is_named(name, "logit")
    return (is_vocabulary and is_product) or (is_scores and len(shape) == 3 and shape[1] > 1)


def log_probabilities(scores: np.ndarray) -> np.ndarray:
    """Of rows of logits, or of probabilities."""
    scores = scores.astype(np.float32, copy=False)
    if scores[:1].min(initial=0) >= 0 and np.allclose(scores[:1].sum(axis=1), 1, atol=0.02):
        scores = np.log(np.maximum(scores, 1e-7))
    shifted = np.maximum(scores - scores.max(axis=1, keepdims=True), -1e4)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


class Tokens(Measure):
    def _rows(self, outputs: Feed, feed: Feed) -> np.ndarray:
        scores, given = outputs[self.name], feed.get(self.role.input or "")
        if given is not None and scores.ndim == 3 and len(given) == len(scores) and given.shape[1] >= scores.shape[1]:
            return scores[is_text(given)[:, -scores.shape[1] :]]  # With a cache, the mask covers the past too.
        return scores.reshape(-1, scores.shape[-1])

    def tally(self, truth: Feed, got: Feed, feed: Feed) -> np.ndarray:
        right, built = (log_probabilities(self._rows(each, feed)) for each in (truth, got))
        divergence = np.einsum("tv,tv->t", np.exp(right), right - built).sum(dtype=np.float64)
        return np.array([len(right), max(divergence, 0), np.sum(right.argmax(axis=1) != built.argmax(axis=1))])

    @property
    def is_telling(self) -> bool:
        return any(count for count, _, _ in self.tallies)

    def losses(self) -> list[Loss]:
        count, divergence, changed = np.sum(self.tallies, axis=0)
        disagreement, room = beyond_doubt(changed, count), NOISE_OF_4_BITS if self.role.is_4_bit else 1
        most = MOST_DIVERGENCE * room**2
        return [
            Loss("has a KL divergence of {} from the float model's", divergence / count, most, True, ".3g"),
            Loss("has another next token than the float model in {} of places", disagreement, MOST_CHANGED * room),
        ]

    def figures(self) -> dict[str, float]:
        count, divergence, changed = np.sum(self.tallies, axis=0)
        return {
            "KL divergence": round(divergence / count, 4),
            "next tokens kept, %": round(100 - 100 * changed / count, 1),
        }

    def noise(self, tally: np.ndarray) -> float:
        return tally[1] / np.mean(self.tallies, axis=0)[0] / MOST_DIVERGENCE

    def shown(self, outputs: Feed, feed: Feed) -> str:
        return "next tokens " + " ".join(map(str, self._rows(outputs, feed)[:_SHOWN].argmax(axis=1)))


MEASURE, TAKES = Tokens, "floats with the vocabulary on the last axis"

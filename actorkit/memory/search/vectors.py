"""Embeddings: as they are stored, and as a matrix."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...base import needs_extra

with needs_extra("embeddings", "an embedder"):
    import numpy

Scores = numpy.typing.NDArray[numpy.float32]

_STORED = "<f2"
_ABSENT = -2


def packed(vectors: Sequence[Sequence[float]]) -> list[bytes]:
    matrix = numpy.asarray(vectors, numpy.float32)
    if matrix.ndim != 2 or not (lengths := numpy.linalg.norm(matrix, axis=1, keepdims=True)).all():
        raise ValueError("embeddings are lists of numbers, of one length, and not all zero")
    if not numpy.isfinite(lengths).all():
        raise ValueError("an embedding holds something that is not a number")
    return [row.tobytes() for row in (matrix / lengths).astype(_STORED)]


class Matrix:
    def __init__(self, first: bytes) -> None:
        self.size = len(first)
        self._rows = numpy.zeros((0, self.size // 2), numpy.float32)
        self._present = numpy.zeros(0, bool)

    def put(self, row: int, vector: bytes | None) -> None:
        if (missing := row + 1 - len(self._rows)) > 0:
            more = max(missing, len(self._rows) // 8, 16)
            self._rows = numpy.pad(self._rows, ((0, more), (0, 0)))
            self._present = numpy.pad(self._present, (0, more))
        self._present[row] = vector is not None
        if vector is not None:
            self._rows[row] = numpy.frombuffer(vector, _STORED)

    def scores(self, vector: bytes, count: int) -> Scores:
        """For the first `count` rows."""
        self.put(count, None)
        scores = self._rows[:count] @ numpy.frombuffer(vector, _STORED).astype(numpy.float32)
        scores[~self._present[:count]] = _ABSENT
        return scores


def highest(scores: Scores, count: int, filters: Iterable[Sequence[Sequence[int]]]) -> list[int]:
    """A row must be in one of the lists of each filter."""
    for lists in filters:
        kept = numpy.full_like(scores, _ABSENT)
        for rows in map(numpy.asarray, filter(len, lists)):
            kept[rows] = scores[rows]
        scores = kept
    top = numpy.argpartition(scores, -min(count, len(scores)))[-count:]
    return [row for row in top[numpy.argsort(-scores[top])].tolist() if scores[row] > _ABSENT]

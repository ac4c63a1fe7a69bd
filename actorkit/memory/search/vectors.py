"""Packs embeddings for the store, and computes similarities with numpy.

Import this module only when there is an embedder, because numpy is optional.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...base import needs_extra

with needs_extra("embeddings", "an embedder"):
    import numpy

Scores = numpy.typing.NDArray[numpy.float32]

_STORED_TYPE = "<f2"
_NO_VECTOR = -2  # Below every cosine similarity.


def pack_vectors(vectors: Sequence[Sequence[float]]) -> list[bytes]:
    """Scale each vector to length 1, so that a dot product is the cosine similarity."""
    matrix = numpy.asarray(vectors, numpy.float32)
    if matrix.ndim != 2 or not (lengths := numpy.linalg.norm(matrix, axis=1, keepdims=True)).all():
        raise ValueError("embeddings are lists of numbers, of one length, and not all zero")
    if not numpy.isfinite(lengths).all():
        raise ValueError("an embedding holds something that is not a number")
    return [row.tobytes() for row in (matrix / lengths).astype(_STORED_TYPE)]


class VectorMatrix:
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
            self._rows[row] = numpy.frombuffer(vector, _STORED_TYPE)

    def scores(self, vector: bytes, count: int) -> Scores:
        """Return the similarity of `vector` to each of the first `count` rows."""
        self.put(count, None)  # Grow the matrix to at least `count` rows.
        scores = self._rows[:count] @ numpy.frombuffer(vector, _STORED_TYPE).astype(numpy.float32)
        scores[~self._present[:count]] = _NO_VECTOR
        return scores


def top_rows(scores: Scores, count: int, filters: Iterable[Sequence[Sequence[int]]]) -> list[int]:
    """Return up to `count` rows, the highest score first.

    Each filter is a group of lists of rows. To pass a filter, a row must be in one of its lists.
    """
    for lists in filters:
        kept = numpy.full_like(scores, _NO_VECTOR)
        for rows in map(numpy.asarray, filter(len, lists)):
            kept[rows] = scores[rows]
        scores = kept
    top = numpy.argpartition(scores, -min(count, len(scores)))[-count:]
    return [row for row in top[numpy.argsort(-scores[top])].tolist() if scores[row] > _NO_VECTOR]

"""Reranking models, which read a query together with each of its best matches."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, pstdev

from supervisors.utils import check_count

from ..tools import Guard, Retry
from .model_calls import RETRY, model_tool, start_for_model, warn_of_error
from .notes import Note, searchable_text
from .search.ranking import Score

_MAX_DEPTH = 1000
# The model's score replaces this share of the score that a note got for its own text.
_REPLACED_SHARE = 0.6
_MODEL_WEIGHT = 0.8  # The weight of one standard deviation of the model's scores.


class Reranker(ABC):
    """The base class of reranking models. To add a model, subclass it and implement `score`.

    Args:
        name: Identifies the model in errors and events, as in `MyReranker("rerank-1")`.
        depth: How many of a search's best matches the model reads, up to 1,000. A larger number
            finds more, and takes longer in proportion.
        guards: Guards for each call of `score`, as for `tool`.
        timeout: The seconds that each attempt may take, or None for no limit.
        retry: Which failures are tried again. By default, they are timeouts, rate limits and
            failures of the service.

    Raises:
        TypeError: `name` is not text, or is empty.
        ValueError: `depth` is out of range.
    """

    def __init__(
        self,
        name: str,
        *,
        depth: int = 20,
        guards: Iterable[Guard] = (),
        timeout: float | None = 60,
        retry: Retry | None = RETRY,
    ) -> None:
        if not (isinstance(name, str) and name):
            raise TypeError(f"a reranker's name is text, not {name!r}")
        check_count(f"the reranker {name}: depth", depth)
        if depth > _MAX_DEPTH:
            raise ValueError(f"the reranker {name}: depth is at most {_MAX_DEPTH:,}")
        self.name, self.depth = name, depth
        self._tool = model_tool(self.score, f"reranker {name}", guards, timeout, retry)

    @abstractmethod
    async def score(self, query: str, texts: list[str]) -> Sequence[float]:
        """Return how well each text answers the query. Do not retry here: the caller does that.

        Args:
            query: The text that is searched for.
            texts: Up to `depth` texts, each of at most 8,000 bytes.

        Returns:
            One number for each text, in order. Higher is better, and the scale does not matter.

        The call is cancelled at the reranker's timeout, or when the search is cancelled.
        """


async def reranked(
    reranker: Reranker,
    query: str,
    notes: list[Note],
    scores: Mapping[str, Score],
) -> list[Note]:
    """Order the notes by the model's scores and their first `scores` together.

    The first scores still count, because the model knows nothing of neighbours or dates.
    """
    texts = [searchable_text(note) for note in notes]
    if len(notes) < 2 or (found := await _try_score(reranker, query, texts)) is None:
        return notes
    total = [
        scores[note.id].total - _REPLACED_SHARE * scores[note.id].own + _MODEL_WEIGHT * score
        for note, score in zip(notes, _standardised(found), strict=True)
    ]
    return [notes[at] for at in sorted(range(len(notes)), key=lambda at: -total[at])]


def _standardised(scores: Sequence[float]) -> list[float]:
    mean, deviation = fmean(scores), pstdev(scores) or 1
    return [(score - mean) / deviation for score in scores]


async def _try_score(reranker: Reranker, query: str, texts: Sequence[str]) -> list[float] | None:
    """Return None if the model fails."""
    arguments = start_for_model(query), list(map(start_for_model, texts))
    try:
        # Bypass the journal and the trace, which already record the search.
        scores = list(map(float, await reranker._tool._call(arguments, {}, None, None)))
        if len(scores) != len(texts) or not all(map(math.isfinite, scores)):
            raise ValueError(f"{reranker.name} did not give a number for each of the texts")
    except Exception as error:
        warn_of_error("reranker", "a search is not reranked", error)
        return None
    return scores

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from anyio import to_thread

from supervisors import Backoff

from ..base import needs_extra
from ..tools import Guard, Retry, Semaphore, Tool

_SMALL_MODEL = "Xenova/all-MiniLM-L6-v2"
# OpenAI takes 8,192 tokens in a text and 300,000 in a request, and a token is at least a byte.
_TEXTS_AT_ONCE = 32
_MOST_BYTES = 8000
_RETRY = Retry(on=("timeout", "rate_limit", "service"), backoff=Backoff(0.5), deadline=60)
_loading = threading.Lock()


class Embedder(ABC):
    """An embedding model. To add one, write `embed`. Vectors of another `name` are never compared.

    A note that shares no word with a query is found only if their similarity reaches `floor`.
    """

    def __init__(
        self,
        name: str,
        *,
        floor: float = 0.25,
        guards: Iterable[Guard] = (),
        timeout: float | None = 60,
        retry: Retry | None = _RETRY,
    ) -> None:
        from .search.vectors import packed

        if not (isinstance(name, str) and name):
            raise TypeError(f"an embedder's name is text, not {name!r}")
        if not (isinstance(floor, int | float) and -1 <= floor <= 1):
            raise ValueError(f"the embedder {name}: floor is from -1 to 1, not {floor!r}")
        self.name, self.floor, self._packed = name, floor, packed
        tool: Tool[..., Any] = Tool(self.embed, None)
        tool.__name__ = f"embeddings {name}"
        self._tool = tool.options(guards=guards, timeout=timeout, retry=retry)

    @abstractmethod
    async def embed(self, texts: list[str], *, is_query: bool) -> Sequence[Sequence[float]]:
        """Make one attempt to get a vector for each text."""

    async def _vectors(self, texts: Sequence[str], *, is_query: bool = False) -> list[bytes]:
        vectors: list[bytes] = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = texts[start : start + _TEXTS_AT_ONCE]
            some = [
                text.encode(errors="replace")[:_MOST_BYTES].decode(errors="ignore") for text in some
            ]
            # Past the journal and the trace: the search that wants them is recorded itself.
            found = await self._tool._call((some,), {"is_query": is_query}, None, None)
            if len(found) != len(some):
                raise ValueError(f"{self.name} gave {len(found)} vectors for {len(some)} texts")
            vectors += self._packed(found)
        return vectors


class LocalEmbedder(Embedder):
    """A model that fastembed runs in this process, and downloads when it is first used.

    The default takes 23 MB, and knows only English. `folder` is where models are kept.
    """

    def __init__(
        self, name: str = _SMALL_MODEL, *, floor: float = 0.25, folder: str | None = None
    ) -> None:
        super().__init__(name, floor=floor, timeout=None, retry=None)
        with needs_extra("embeddings", "LocalEmbedder"):
            import fastembed
        self._fastembed, self._folder = fastembed, folder
        self._model: Any = None
        known = {it["model"].lower() for it in fastembed.TextEmbedding.list_supported_models()}
        if name.lower() not in known:
            if name != _SMALL_MODEL:
                raise ValueError(f"{name!r} is not in fastembed's list_supported_models()")
            _register_the_small_model()

    async def embed(self, texts: list[str], *, is_query: bool) -> Sequence[Sequence[float]]:
        return await to_thread.run_sync(self._embed, texts, is_query, abandon_on_cancel=True)

    def _embed(self, texts: list[str], is_query: bool) -> list[Any]:
        with _loading:
            self._model = self._model or self._fastembed.TextEmbedding(self.name, self._folder)
        return list((self._model.query_embed if is_query else self._model.passage_embed)(texts))


def _register_the_small_model() -> None:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    source, file = ModelSource(hf=_SMALL_MODEL), "onnx/model_quantized.onnx"
    TextEmbedding.add_custom_model(_SMALL_MODEL, PoolingType.MEAN, True, source, 384, file)


class OpenAIEmbedder(Embedder):
    """OpenAI's embeddings, or those of any server with the same protocol.

    The key and the address follow the rules of `OpenAIModel`.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | Semaphore[str] | None = None,
        floor: float = 0.25,
        guards: Iterable[Guard] = (),
        timeout: float | None = 60,
        retry: Retry | None = _RETRY,
    ) -> None:
        with needs_extra("openai", "OpenAIEmbedder"):
            import openai  # noqa: F401

        from ..agents import OpenAIModel

        guards = [*guards, api_key] if isinstance(api_key, Semaphore) else guards
        super().__init__(name, floor=floor, guards=guards, timeout=timeout, retry=retry)
        self._service = OpenAIModel(name, base_url=base_url, api_key=api_key)

    async def embed(self, texts: list[str], *, is_query: bool) -> Sequence[Sequence[float]]:
        async with self._service._keyed_client() as client:
            # The SDK would ask for base64, which some servers do not know.
            reply = await client.embeddings.create(
                model=self.name, input=texts, encoding_format="float"
            )
        return [each.embedding for each in sorted(reply.data, key=lambda each: each.index)]

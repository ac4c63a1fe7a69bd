"""Embedding models, which turn texts into vectors for searching by meaning."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from anyio import to_thread

from ..base import needs_extra
from ..tools import Guard, Retry, Semaphore
from .model_calls import RETRY, model_tool, start_for_model, warn_of_error

_DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
# OpenAI accepts 300,000 tokens in one request.
_BATCH_SIZE = 32
_load_lock = threading.Lock()


class Embedder(ABC):
    """The base class of embedding models. To add a model, subclass it and implement `embed`.

    Only the first 8,000 bytes of a note are embedded.

    Args:
        name: Identifies the model. Vectors that were made under another name are never compared.
        floor: The similarity, from -1 to 1, that a note needs in order to be found when it shares
            no word with the query. Raise it for models such as BGE, which score everything higher.
        guards: Guards for each call of `embed`, as for `tool`.
        timeout: The seconds that each attempt may take, or None for no limit.
        retry: Which failures are tried again. By default, they are timeouts, rate limits and
            failures of the service.

    Raises:
        TypeError: `name` is not text, or is empty.
        ValueError: `floor` is out of range.
    """

    def __init__(
        self,
        name: str,
        *,
        floor: float = 0.25,
        guards: Iterable[Guard] = (),
        timeout: float | None = 60,
        retry: Retry | None = RETRY,
    ) -> None:
        from .search.vectors import pack_vectors

        if not (isinstance(name, str) and name):
            raise TypeError(f"an embedder's name is text, not {name!r}")
        if not (isinstance(floor, int | float) and -1 <= floor <= 1):
            raise ValueError(f"the embedder {name}: floor is from -1 to 1, not {floor!r}")
        self.name, self.floor, self._pack_vectors = name, floor, pack_vectors
        self._tool = model_tool(self.embed, f"embeddings {name}", guards, timeout, retry)

    @abstractmethod
    async def embed(self, texts: list[str], *, is_query: bool) -> Sequence[Sequence[float]]:
        """Return one vector for each text, in order. Do not retry here: the caller does that.

        Args:
            texts: Up to 32 texts, each of at most 8,000 bytes.
            is_query: Whether the texts are search queries, rather than notes.

        Returns:
            The vectors, which all have the same length.

        The call is cancelled at the embedder's timeout, or when its caller is cancelled.
        """

    async def _vectors(self, texts: Sequence[str], *, is_query: bool = False) -> list[bytes]:
        vectors: list[bytes] = []
        for start in range(0, len(texts), _BATCH_SIZE):
            batch = list(map(start_for_model, texts[start : start + _BATCH_SIZE]))
            # Bypass the journal and the trace, which already record the search or the write.
            found = await self._tool._call((batch,), {"is_query": is_query}, None, None)
            if len(found) != len(batch):
                raise ValueError(f"{self.name} gave {len(found)} vectors for {len(batch)} texts")
            vectors += self._pack_vectors(found)
        return vectors


class ImageEmbedder(Embedder):
    """The base class of models that give similar vectors to an image and to its description.

    To add a model, subclass it. Implement `embed` for queries, and `embed_image` for images.

    In the results of a search, images alternate with the matches of text, and a note that matches
    in both ways comes first. An image that cannot be read, or that is given by its URL, is found
    only by its note's text. With every store, a scope's image vectors are read again after each
    write to that scope.

    Args:
        name: As for `Embedder`.
        floor: The similarity, from -1 to 1, that an image needs in order to be found.
        guards: Guards for each call of either method, as for `tool`.
        timeout: As for `Embedder`.
        retry: As for `Embedder`.
    """

    def __init__(
        self,
        name: str,
        *,
        floor: float = 0.25,
        guards: Iterable[Guard] = (),
        timeout: float | None = 60,
        retry: Retry | None = RETRY,
    ) -> None:
        guards = tuple(guards)
        super().__init__(name, floor=floor, guards=guards, timeout=timeout, retry=retry)
        self._image_tool = model_tool(self.embed_image, self._tool.__name__, guards, timeout, retry)

    @abstractmethod
    async def embed_image(self, data: bytes, media_type: str) -> Sequence[float]:
        """Return the vector of one image. Do not retry here: the caller does that.

        Args:
            data: The content of the image's file.
            media_type: The type of the content, such as "image/png".

        Returns:
            A vector of the same length as the vectors of `embed`.

        The call is cancelled at the embedder's timeout, or when its caller is cancelled.
        """

    async def _image_vector(self, data: bytes, media_type: str) -> bytes:
        found = await self._image_tool._call((data, media_type), {}, None, None)
        return self._pack_vectors([found])[0]


class LocalEmbedder(Embedder):
    """A model that fastembed runs in this process. It is downloaded when it is first used.

    Args:
        name: One of fastembed's models. The default takes 23 MB, and knows only English. For
            Chinese, use "BAAI/bge-small-zh-v1.5".
        floor: As for `Embedder`.
        folder: Where downloaded models are kept.

    Raises:
        ValueError: fastembed does not know the model.
        ImportError: The extra `embeddings` is not installed.
    """

    def __init__(
        self, name: str = _DEFAULT_MODEL, *, floor: float = 0.25, folder: str | None = None
    ) -> None:
        super().__init__(name, floor=floor, timeout=None, retry=None)
        with needs_extra("embeddings", "LocalEmbedder"):
            import fastembed
        self._fastembed, self._folder = fastembed, folder
        self._model: fastembed.TextEmbedding | None = None
        known = {it["model"].lower() for it in fastembed.TextEmbedding.list_supported_models()}
        if name.lower() not in known:
            if name != _DEFAULT_MODEL:
                raise ValueError(f"{name!r} is not in fastembed's list_supported_models()")
            _register_default_model()

    async def embed(self, texts: list[str], *, is_query: bool) -> Sequence[Sequence[float]]:
        """Embed texts in a thread. If the call is cancelled, the thread still runs to its end.

        Args:
            texts: The texts to embed.
            is_query: Whether the texts are search queries, rather than notes.

        Returns:
            One vector for each text, in order.
        """
        return await to_thread.run_sync(self._embed, texts, is_query, abandon_on_cancel=True)

    def _embed(self, texts: list[str], is_query: bool) -> list[Any]:
        with _load_lock:
            self._model = self._model or self._fastembed.TextEmbedding(self.name, self._folder)
        return list((self._model.query_embed if is_query else self._model.passage_embed)(texts))


def _register_default_model() -> None:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    source, file = ModelSource(hf=_DEFAULT_MODEL), "onnx/model_quantized.onnx"
    TextEmbedding.add_custom_model(_DEFAULT_MODEL, PoolingType.MEAN, True, source, 384, file)


class OpenAIEmbedder(Embedder):
    """An embedding model of OpenAI, or of any server with the same protocol.

    Args:
        name: The server's name for the model.
        base_url: The server's address, as for `OpenAIModel`.
        api_key: A key, or a semaphore that lends keys, as for `OpenAIModel`.
        floor: As for `Embedder`.
        guards: As for `Embedder`.
        timeout: As for `Embedder`.
        retry: As for `Embedder`.

    Raises:
        ImportError: The extra `embeddings` or `openai` is not installed.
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
        retry: Retry | None = RETRY,
    ) -> None:
        with needs_extra("openai", "OpenAIEmbedder"):
            import openai  # noqa: F401

        from ..agents import OpenAIModel

        guards = [*guards, api_key] if isinstance(api_key, Semaphore) else guards
        super().__init__(name, floor=floor, guards=guards, timeout=timeout, retry=retry)
        self._service = OpenAIModel(name, base_url=base_url, api_key=api_key)

    async def embed(self, texts: list[str], *, is_query: bool) -> Sequence[Sequence[float]]:
        """Embed texts in one request to the server. A cancellation abandons the request.

        Args:
            texts: The texts to embed.
            is_query: Has no effect, because the protocol treats queries and notes alike.

        Returns:
            One vector for each text, in order.
        """
        async with self._service._sdk_client() as client:
            # By default the SDK asks for base64, which a few servers do not support.
            reply = await client.embeddings.create(
                model=self.name, input=texts, encoding_format="float"
            )
        # Gemini's server leaves the index out when it is 0.
        return [each.embedding for each in sorted(reply.data, key=lambda each: each.index or 0)]


async def try_embed(
    embedder: Embedder | None, texts: list[str], *, is_query: bool = False
) -> Sequence[bytes | None]:
    """If the model fails, return None for each text: notes are still stored and found by words."""
    try:
        if embedder is not None:
            return await embedder._vectors(texts, is_query=is_query)
    except Exception as error:
        warn_of_error("embedder", "only words are used", error)
    return [None] * len(texts)

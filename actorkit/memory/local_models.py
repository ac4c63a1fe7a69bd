"""A reranker and an image embedder that the transformers library runs in this process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from io import BytesIO
from typing import Protocol, TypeVar

from anyio import to_thread

from ..base import needs_extra
from .embedders import ImageEmbedder
from .rerankers import Reranker

T = TypeVar("T")

_MAX_TOKENS = 256
_PAIRS_PER_BATCH = 8
# Pillow knows many more formats, and reads some of them by starting another program.
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_MAX_PIXELS = 64_000_000
# transformers changes global state while it loads a model.
_load_lock = threading.Lock()


# These protocols describe the little that is used of torch and transformers. Reading the two
# libraries' own annotations would add minutes to every type check.
class _Matrix(Protocol):
    def tolist(self) -> list[list[float]]: ...


class _Output(Protocol):
    logits: _Matrix
    pooler_output: _Matrix


class _Network(Protocol):
    def __call__(self, **inputs: object) -> _Output: ...
    def get_text_features(self, **inputs: object) -> _Output: ...
    def get_image_features(self, **inputs: object) -> _Output: ...


class _Preprocessor(Protocol):
    def __call__(self, *texts: list[str], **options: object) -> Mapping[str, object]: ...


class _Model:
    """A model and its preprocessor, which are loaded at their first use."""

    def __init__(
        self, feature: str, auto_classes: tuple[str, str], name: str, folder: str | None
    ) -> None:
        with needs_extra("transformers", feature):
            for module in ("torch", "transformers", "PIL"):  # Importing them takes seconds.
                if find_spec(module) is None:
                    raise ModuleNotFoundError(name=module)
        self._auto_classes, self._name, self._folder = auto_classes, name, folder
        self._loaded: tuple[_Network, _Preprocessor] | None = None
        # A tokenizer is not thread-safe, and one call of a model already uses all the cores.
        self._lock = threading.Lock()

    async def run(self, work: Callable[[_Network, _Preprocessor], T]) -> T:
        return await to_thread.run_sync(self._run, work, abandon_on_cancel=True)

    def _run(self, work: Callable[[_Network, _Preprocessor], T]) -> T:
        with self._lock:
            self._loaded = self._loaded or self._load()
            return work(*self._loaded)

    def _load(self) -> tuple[_Network, _Preprocessor]:
        with _load_lock:
            transformers = import_module("transformers")
            model, preprocessor = (getattr(transformers, it) for it in self._auto_classes)
            # Never run a model's own code, or read its weights from a pickle.
            options = {"cache_dir": self._folder, "trust_remote_code": False}
            prepare = preprocessor.from_pretrained(self._name, **options)
            network = model.from_pretrained(self._name, use_safetensors=True, **options)
            return network.requires_grad_(False), prepare


class LocalReranker(Reranker):
    """A cross-encoder that runs in this process. It is downloaded when it is first used.

    It needs the extra `transformers`, which installs PyTorch. On Linux without a GPU, install
    PyTorch's CPU build first, because the default build takes several gigabytes.

    Args:
        name: The name on Hugging Face, or the folder, of a cross-encoder with safetensors weights.
            The default takes 91 MB, and knows only English.
        depth: As for `Reranker`.
        folder: Where downloaded models are kept.

    Raises:
        ImportError: The extra `transformers` is not installed.
    """

    def __init__(
        self,
        name: str = "cross-encoder/ms-marco-MiniLM-L6-v2",
        *,
        depth: int = 20,
        folder: str | None = None,
    ) -> None:
        super().__init__(name, depth=depth, timeout=None, retry=None)
        self._model = _Model(
            "LocalReranker", ("AutoModelForSequenceClassification", "AutoTokenizer"), name, folder
        )

    async def score(self, query: str, texts: list[str]) -> Sequence[float]:
        """Score texts in a thread. If the call is cancelled, the thread still runs to its end.

        Args:
            query: The text that is searched for.
            texts: The texts to score. The model reads 256 tokens of the query and a text together.

        Returns:
            The model's logit for each text.
        """
        return await self._model.run(partial(_score, query, texts))


def _score(query: str, texts: list[str], model: _Network, tokenizer: _Preprocessor) -> list[float]:
    # Texts of similar lengths share a batch, so that little work goes into padding.
    ordered, scores = sorted(dict.fromkeys(texts), key=len), dict[str, float]()
    for start in range(0, len(ordered), _PAIRS_PER_BATCH):
        batch = ordered[start : start + _PAIRS_PER_BATCH]
        inputs = tokenizer(
            [query] * len(batch),
            batch,
            padding=True,
            truncation=True,
            max_length=_MAX_TOKENS,
            return_tensors="pt",
        )
        # In a model with two labels, the last label means "relevant".
        logits = model(**inputs).logits.tolist()
        scores |= {text: row[-1] for text, row in zip(batch, logits, strict=True)}
    return [scores[text] for text in texts]


class LocalImageEmbedder(ImageEmbedder):
    """An image-and-text model that runs in this process. It is downloaded when it is first used.

    Args:
        name: The name on Hugging Face, or the folder, of a SigLIP model with safetensors weights.
            The default takes 813 MB, and knows only English.
        floor: As for `ImageEmbedder`. The default suits the default model.
        folder: Where downloaded models are kept.

    Raises:
        ImportError: The extra `transformers` is not installed.
    """

    def __init__(
        self,
        name: str = "google/siglip-base-patch16-224",
        *,
        floor: float = 0.05,
        folder: str | None = None,
    ) -> None:
        self._model = _Model("LocalImageEmbedder", ("AutoModel", "AutoProcessor"), name, folder)
        super().__init__(name, floor=floor, timeout=None, retry=None)

    async def embed(self, texts: list[str], *, is_query: bool) -> Sequence[Sequence[float]]:
        """Embed texts in a thread. If the call is cancelled, the thread still runs to its end.

        Args:
            texts: The texts to embed. The default model reads the first 64 tokens of each.
            is_query: Has no effect.

        Returns:
            One vector for each text, in order.
        """
        return await self._model.run(partial(_text_vectors, texts))

    async def embed_image(self, data: bytes, media_type: str) -> Sequence[float]:
        """Embed an image in a thread. If the call is cancelled, the thread still runs to its end.

        Args:
            data: The content of a PNG, JPEG, WebP, GIF, BMP or TIFF file.
            media_type: Has no effect, because the format is detected from the content.

        Returns:
            The image's vector.

        Raises:
            ValueError: The image has more than 64 megapixels.
            OSError: The content cannot be read as an image.
        """
        return await self._model.run(partial(_image_vector, data))


def _text_vectors(texts: list[str], model: _Network, processor: _Preprocessor) -> list[list[float]]:
    # SigLIP was trained on texts that are padded to the full length.
    inputs = processor(text=texts, padding="max_length", truncation=True, return_tensors="pt")
    return model.get_text_features(**inputs).pooler_output.tolist()


def _image_vector(data: bytes, model: _Network, processor: _Preprocessor) -> list[float]:
    from PIL import Image, ImageOps

    with Image.open(BytesIO(data), formats=_IMAGE_FORMATS) as image:
        if image.width * image.height > _MAX_PIXELS:
            raise ValueError(f"an image has more than {_MAX_PIXELS:,} pixels")
        upright = ImageOps.exif_transpose(image).convert("RGBA")
    # Without a background, the transparent parts of an image would usually be black.
    flat = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    inputs = processor(images=flat, return_tensors="pt")
    return model.get_image_features(**inputs).pooler_output.tolist()[0]

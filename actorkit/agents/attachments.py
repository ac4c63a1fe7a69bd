"""Images, PDFs and audio that accompany a prompt or a tool's result."""

from __future__ import annotations

import mimetypes
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import attrs

from supervisors.utils import check_count

from ..base import stored_as
from ..values import Blob, Immutable

MAX_BYTES = 20_000_000
"""The limit for one attachment, and for all the attachments of one message."""
MAX_COUNT = 100

_MEDIA_TYPE = re.compile(r"(image|audio)/[a-z0-9.+-]{1,64}|application/pdf")
_REGISTERED_TYPES = {
    "image/jpg": "image/jpeg",
    "audio/mp3": "audio/mpeg",
    "audio/x-wav": "audio/wav",
}
# Python 3.11's own table lacks these.
_TYPES_BY_SUFFIX = {
    ".webp": "image/webp",
    ".flac": "audio/flac",
    ".ogg": "audio/ogg",
    ".m4a": "audio/mp4",
}
_URL_SCHEMES = ("https", "http", "gs", "s3")
_MAX_URL_LENGTH = 8000
_MAX_NAME_LENGTH = 200

# Providers count differently, so these are only typical values.
_TOKENS_PER_IMAGE = 1000
_TOKENS_PER_PAGE = 1500
_AUDIO_BYTES_PER_TOKEN = 1000
_PDF_PAGE = re.compile(rb"/Type\s{0,4}/Page\b")


def _check_size(size: int, title: str) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{title} must not exceed {MAX_BYTES // 10**6} MB, and has {size:,} bytes")


def _as_blob(data: bytes | bytearray | memoryview | Blob) -> Blob:
    if isinstance(data, Blob):
        return data
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(
            f"an attachment's data is bytes, not {type(data).__name__}."
            " For a file or an address, use Attachment.from_path or Attachment.from_url"
        )
    _check_size(len(data), "an attachment")
    return Blob.of(bytes(data))


def _as_media_type(text: str) -> str:
    media_type = str(text).partition(";")[0].strip().lower()
    if not _MEDIA_TYPE.fullmatch(media_type):
        raise ValueError(
            'an attachment is an image, audio or a PDF, with a media type such as "image/png",'
            f" not {text!r:.100}. Put the content of a text file in the prompt"
        )
    return _REGISTERED_TYPES.get(media_type, media_type)


def _as_name(text: str) -> str:
    return "".join(filter(str.isprintable, text[:_MAX_NAME_LENGTH]))


def _media_type_of(name: str) -> str:
    suffix = PurePosixPath(name).suffix.lower()
    if (found := _TYPES_BY_SUFFIX.get(suffix) or mimetypes.guess_type(f"file{suffix}")[0]) is None:
        raise ValueError(f"the name {name!r:.100} does not show its type: pass media_type=")
    return found


def _estimate_tokens(attachment: Attachment) -> int:
    blob, kind = attachment._data, attachment.media_type.partition("/")[0]
    if kind == "image":
        return _TOKENS_PER_IMAGE
    if kind == "audio":
        return blob.size // _AUDIO_BYTES_PER_TOKEN + 1
    # A compressed PDF hides its list of pages, and then counts as one page.
    return _TOKENS_PER_PAGE * max(len(_PDF_PAGE.findall(blob.data or b"")), 1)


@stored_as("Attachment")
@attrs.frozen(repr=False)
class Attachment(Immutable):
    """An image, a PDF or audio for a model. Pass it with a prompt, or return it from a tool.

    A tool may return an attachment alone, or inside a list, a dict or a record. Plain `bytes` in a
    result reach the model as Base64 text instead. A prompt's attachments are sent before its text,
    as Anthropic and Google recommend. The name of a PDF is sent as a line of text before the file.

    Args:
        data: The content, of at most 20 MB.
        media_type: The type of the content, such as "image/png", "application/pdf" or "audio/wav".
        name: A file name, by which notes and traces refer to the attachment.
        url: The address of an attachment that `from_url` has made.
        tokens: The attachment's size in the model's context. It counts in the size of a request and
            against a budget. The default is an estimate: 1,000 for an image, 1,500 for each page of
            a PDF, and one for each kilobyte of audio. A PDF that is compressed or is given by URL
            counts as one page.

    Raises:
        TypeError: `data` is not bytes.
        ValueError: The content is empty or too large, or is not an image, a PDF or audio.

    **Limits.** One message has at most 100 attachments, with at most 20 MB together. A provider may
    have lower limits. If a prompt exceeds a limit, `run` raises `ValueError`. If a tool's result
    exceeds a limit, the model gets the text, and a line that says that the attachments were
    dropped. An attachment in a result is also replaced by a line of text if the model cannot read
    it.

    **In the context.** Old attachments are masked like old results, by default after 10 to 20
    replies of the model. A line with the name and the type remains. They are masked sooner if a
    request would otherwise hold more than 20 MB. The prompt of the run in progress always keeps its
    attachments.

    **In the store.** A durable agent stores each attachment once, under a digest of its content.
    When the model can no longer see an attachment, the content leaves the agent's memory. It stays
    in the store for as long as the history does, and `Agent.history` reads it from there. Erasing
    the agent deletes it. There are three cases with further copies:

    - The stored message and the recorded tool calls of a turn have their own copies until the turn
      ends.
    - A stream with a `message_id` keeps its updates for as long as the id is kept.
    - An attachment that is sent again after it has left the conversation is stored a second time.

    **In the trace.** The trace holds only the name, type, size, digest and URL. A replay compares
    digests, so `has_data` is False in a replay.
    """

    _data: Blob = attrs.field(converter=_as_blob)
    media_type: str = attrs.field(converter=_as_media_type)
    name: str = attrs.field(default="", converter=_as_name, kw_only=True, eq=False)
    url: str = attrs.field(default="", kw_only=True)
    tokens: int = attrs.field(
        default=attrs.Factory(_estimate_tokens, takes_self=True), kw_only=True, eq=False
    )

    def __attrs_post_init__(self) -> None:
        check_count("Attachment: tokens", self.tokens)
        if bool(self.size) == bool(self.url):
            raise ValueError("an attachment has either data that is not empty, or a URL")
        is_valid = len(self.url) <= _MAX_URL_LENGTH and urlsplit(self.url).scheme in _URL_SCHEMES
        if self.url and not is_valid:
            raise ValueError(
                "an attachment's URL begins with https://, http://, gs:// or s3://,"
                f" and has at most {_MAX_URL_LENGTH:,} characters"
            )

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], media_type: str | None = None) -> Attachment:
        """Read a file.

        Args:
            path: The file to read.
            media_type: The type of the content. The default comes from the file's extension.

        Raises:
            OSError: The file cannot be read.
            ValueError: The file is empty or too large, or is not an image, a PDF or audio.
        """
        file = Path(path)
        media_type = _as_media_type(media_type or _media_type_of(file.name))
        _check_size(file.stat().st_size, f"the attachment {file.name}")
        with file.open("rb") as stream:  # A device or a pipe does not report its size.
            return cls(stream.read(MAX_BYTES + 1), media_type, name=file.name)

    @classmethod
    def from_url(cls, url: str, media_type: str | None = None) -> Attachment:
        """Refer to a file that the provider will fetch. actorkit itself never fetches the URL.

        The address is only passed on, so it works only with these APIs. In any other case, download
        the file yourself and attach its data.

        - OpenAI's Responses API and Anthropic fetch images and PDFs.
        - Chat Completions fetches images.
        - Google fetches the files of its own Files API, and on Vertex AI any file.
        - Bedrock fetches `s3://` addresses.

        Args:
            url: The address of the file.
            media_type: The type of the content. The default comes from the URL's extension.

        Raises:
            ValueError: The URL is invalid, or its type is not an image, a PDF or audio.
        """
        name = PurePosixPath(urlsplit(url[:_MAX_URL_LENGTH]).path).name
        return cls(b"", media_type or _media_type_of(name), name=name, url=url)

    @property
    def data(self) -> bytes:
        """The content. It is empty for an attachment that has a URL.

        Raises:
            LookupError: `has_data` is False.
        """
        if self._data.data is None and self.size:
            raise LookupError(f"only the type and the size of {self!r} were kept, not its content")
        return self._data.data or b""

    @property
    def has_data(self) -> bool:
        """False if the content was not kept, as in the replay of a trace."""
        return self._data.data is not None or not self.size

    @property
    def size(self) -> int:
        """The length of the content, in bytes."""
        return self._data.size

    def __repr__(self) -> str:
        return f"<Attachment {describe(self)}>"


def describe(attachment: Attachment) -> str:
    size = "by URL" if attachment.url else f"{attachment.size:,} bytes"
    return ", ".join(filter(None, (attachment.name, attachment.media_type, size)))


def with_blob(attachment: Attachment, blob: Blob) -> Attachment:
    return attrs.evolve(attachment, data=blob)


def check_together(attachments: Sequence[Attachment]) -> None:
    """Raise `ValueError` if these attachments are too many or too large for one message."""
    if len(attachments) > MAX_COUNT:
        raise ValueError(f"a message takes {MAX_COUNT} attachments, not {len(attachments):,}")
    _check_size(sum(each.size for each in attachments), "the sum of a message's attachments")

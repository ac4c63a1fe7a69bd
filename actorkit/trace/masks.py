"""Taking secrets out of what the trace stores."""

from __future__ import annotations

import json
import os
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

from ..core.data.form import TAG, TAGGED, Json
from ..core.events import logger
from ..core.loop import Loop
from ..core.tap import Redact
from ..tools.secrets import MASK, Scrubber

_SECRET_NAME = re.compile(
    r"(api_?key|secret(_key)?|private_key|passw(or)?d|authorization|cookie|credentials?"
    r"|(^|access_?|api_?|auth_?|bearer_?|refresh_?)token)$"
)
_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$")
# Each begins with a literal, which lets the search skip most of a text.
_CREDENTIAL = re.compile(
    r"sk-(?<![a-zA-Z0-9]sk-)[\w-]{20,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|xox[abps]-[\w-]{20,}"
    r"|AKIA[0-9A-Z]{16}|AIza[\w-]{35}|hf_[a-zA-Z]{30,}|Bearer [\w.~+/=-]{16,}"
    r"|:(?=//)//[^\s/:@]{1,200}:[^\s/@]{1,200}@"
)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{11,}={0,2}")
_SHORTEST = 8
"""A shorter key, or one in the environment of half as much again, is taken for an ordinary word."""
_MOST_SECRETS = 1000


class Masks:
    def __init__(self, loop: Loop, redact: Redact | None) -> None:
        self._loop, self._redact = loop, redact
        self._secrets: dict[str, None] = {}
        self._scrubber = Scrubber(())
        self._has_failed = False
        variables = (it for name, it in os.environ.items() if _SECRET_VARIABLE.search(name.upper()))
        self.hide(it for it in variables if len(it) >= 1.5 * _SHORTEST)

    def hide(self, secrets: Iterable[str]) -> None:
        if new := [it for it in secrets if it not in self._secrets and len(it) >= _SHORTEST]:
            self._secrets = dict.fromkeys([*self._secrets, *new][-_MOST_SECRETS:])
            self._scrubber = Scrubber(tuple(self._secrets))

    def text(self, field: str, text: str) -> str:
        if _is_secret(field):
            return MASK
        if field == "arguments" and text.lstrip().startswith("{"):  # Of a model's call.
            with suppress(ValueError, RecursionError):
                masked = self.json("", given := json.loads(text))
                text = text if masked == given else json.dumps(masked, ensure_ascii=False)
        text = _CREDENTIAL.sub(_masked, self._scrubbed(text))
        if (self._secrets or self._loop.scrubbers) and _BASE64.fullmatch(text):  # Stored bytes.
            with suppress(ValueError):
                masked = self._scrubbed(raw := b64decode(text).decode("latin-1"))
                text = text if masked == raw else b64encode(masked.encode("latin-1")).decode()
        return text if self._redact is None else self._redacted(self._redact, field, text)

    def json(self, field: str, data: Json) -> Json:
        """Each text is known by the name of the nearest field that holds it."""
        if type(data) is str:
            return self.text(field, data)
        if type(data) is list:
            if len(data) == 2 and type(data[0]) is type(data[1]) is str and _is_secret(data[0]):
                return [self.text(field, data[0]), MASK]  # A name and its value, as in headers.
            return [self.json(field, item) for item in data]
        if type(data) is not dict:
            return data
        is_secret = _is_secret(field)
        if TAG not in data:  # Its keys may be data too.
            items = data.items()
            return {
                self.text("", key): self.json(field if is_secret else key, it) for key, it in items
            }
        parts = ((key, it) for key, it in data.items() if key != TAG)
        return {TAG: data[TAG]} | {
            key: self.json(field if is_secret or key == TAGGED else key, it) for key, it in parts
        }

    def _scrubbed(self, text: str) -> str:
        for scrubber in (self._scrubber, *self._loop.scrubbers):
            text = scrubber.mask(text)
        return text

    def _redacted(self, redact: Redact, field: str, text: str) -> str:
        try:
            if not isinstance(result := redact(field, text), str):
                raise TypeError(f"it must return text, not {type(result).__name__}")
        except Exception:
            if not self._has_failed:
                logger.exception("the trace's redact failed, so the text is masked whole")
            self._has_failed, result = True, MASK
        return result


def _masked(match: re.Match[str]) -> str:
    return f"://{MASK}@" if match[0].startswith("://") else MASK


@lru_cache(maxsize=4096)
def _is_secret(field: str) -> bool:
    return bool(_SECRET_NAME.search(field[-40:].lower().replace("-", "_")))

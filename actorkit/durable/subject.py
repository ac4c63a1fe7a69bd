"""The subject of a purge: the path and the sessions of the person whose data is removed."""

from __future__ import annotations

import json
import re

import attrs

from ..codec import Json, dumps
from .paths import is_within


@attrs.frozen
class Subject:
    path: str
    sessions: frozenset[str] = frozenset()
    all_failure_patterns: bool = False
    runs: frozenset[str] = frozenset()
    """Runs of the trace that have been found to involve the subject."""
    letters: frozenset[str] = frozenset()
    """The ids of the stored dead letters that have been found to belong to the subject."""

    def owns(self, path: str | None) -> bool:
        return isinstance(path, str) and is_within(path, self.path)

    def owns_message(self, path: str | None, fields: Json) -> bool:
        """Whether a stored message is to the subject, from it, or in one of its sessions."""
        sender, _, _, inherited_session = fields.get("origin") or [None] * 4
        sessions = {fields.get("session"), inherited_session}
        return self.owns(path) or self.owns(sender) or not self.sessions.isdisjoint(sessions)

    def is_named_in(self, *texts: str | None) -> bool:
        """Whether free text, such as an error, contains the path as a whole word."""
        pattern = rf"(?<![\w/]){re.escape(self.path)}(?![\w@-])"
        return any(text and re.search(pattern, text) for text in texts)

    def is_in_failure(self, *signatures: str) -> bool:
        return self.all_failure_patterns or self.is_named_in(*signatures)

    def to_text(self) -> str:
        fields = attrs.asdict(self, recurse=False).items()
        return dumps({name: sorted(it) if isinstance(it, frozenset) else it for name, it in fields})

    @classmethod
    def from_text(cls, text: str) -> Subject:
        fields = json.loads(text)
        sets = {name: frozenset(fields[name]) for name in ("sessions", "runs", "letters")}
        return cls(**fields | sets)

"""Sessions, long-term memory, feedback, and learning from failures."""

from importlib import import_module
from typing import TYPE_CHECKING

from .embedders import Embedder, LocalEmbedder, OpenAIEmbedder
from .failures.adaptive import Adaptive
from .failures.explaining import Explanation, why
from .failures.patterns import Pattern, failure_patterns
from .feedback import Feedback
from .memory import Memory
from .notes import Note
from .scopes import ScopeError
from .sessions import Position, Session, SessionTurn

if TYPE_CHECKING:
    from .aids.prefetch import Document, Prefetch, Skill
    from .aids.recall import Recall
    from .aids.sharing import SharedSession
else:
    # These need the extra `agents`, and the rest does not.
    _AIDS = {"Recall": "recall", "SharedSession": "sharing"}
    _AIDS |= dict.fromkeys(("Document", "Prefetch", "Skill"), "prefetch")

    def __getattr__(name: str) -> object:
        if name not in _AIDS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".aids.{_AIDS[name]}", __name__), name)


__all__ = [
    "Adaptive",
    "Document",
    "Embedder",
    "Explanation",
    "Feedback",
    "LocalEmbedder",
    "Memory",
    "Note",
    "OpenAIEmbedder",
    "Pattern",
    "Position",
    "Prefetch",
    "Recall",
    "ScopeError",
    "Session",
    "SessionTurn",
    "SharedSession",
    "Skill",
    "failure_patterns",
    "why",
]

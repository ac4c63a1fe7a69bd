"""A condition that the store checks in the transaction that commits a turn."""

from abc import abstractmethod

from ..core import CommitCondition
from ..store import Expect


class StoredCommitCondition(CommitCondition):
    @abstractmethod
    def condition(self) -> Expect: ...

    @abstractmethod
    def lose(self) -> None:
        """Called when the store has refused a commit that carried the condition."""

from __future__ import annotations

import copy
import os
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

import attrs

from supervisors.utils import check_choice, check_count

from ..actors import System
from ..durable import records_of
from ..store import Pages, kinds
from . import lesson_files
from .collection import Choice, Collection, vectors_of, warn
from .effects import Commit, once
from .embedders import Embedder
from .feedback import Feedback, attach, lesson_from
from .notes import NOTE_KINDS, Kind, Note, tags_from
from .scopes import Caller, Scope, ScopeError, current_caller, standing_in
from .search.catalogue import catalogue_for
from .search.ranking import Pool, Probe, best_of
from .similarity import contradicted
from .summaries import summarised

if TYPE_CHECKING:
    from ..agents import Model, Result

_MOST_AT_ONCE = 10_000
_MOST_FOUND = 1000
_LONGEST_QUERY = 4000
_EDITABLE = ("text", "kind", "title", "summary", "tags", "source", "time", "expires")


class Memory:
    """Lessons, notes and examples, in the store of whichever system calls it.

    A caller sees its actor's private scope, its message's session, and the global scope, which
    only the actor at the path `writer` may change. With an `embedder`, search is by meaning as well
    as by words. A `summariser` sums up long notes. A scope holds at most `capacity` notes.
    """

    def __init__(
        self,
        *,
        embedder: Embedder | None = None,
        summariser: Model | None = None,
        writer: str | None = None,
        capacity: int = 200_000,
    ) -> None:
        if not isinstance(embedder, Embedder | None):
            raise TypeError(f"embedder takes an Embedder, as LocalEmbedder(), not {embedder!r}")
        if not (summariser is None or hasattr(summariser, "complete")):
            raise TypeError(f"summariser takes a Model, not {summariser!r}")
        if not isinstance(writer, str | None):
            raise TypeError(f"writer takes the path of an actor, not {writer!r}")
        check_count("Memory: capacity", capacity)
        self._embedder, self._summariser = embedder, summariser
        self._writer, self._capacity = writer, capacity
        self._caller: Callable[[], Caller] = current_caller
        self._has_warned: set[str] = set()

    def view(self, system: System, *, actor: str | None = None, session: str | None = None) -> Self:
        """The memory as that actor sees it in that session, for code outside the actors."""
        twin = copy.copy(self)
        twin._caller = partial(standing_in, system, actor, session)
        twin._caller().owners()
        return twin

    async def remember(self, note: str | Note, *, scope: Scope = "private") -> Note:
        """Returns it as it is stored, which may be an earlier one that says the same."""
        return (await self.remember_all([note], scope=scope))[0]

    async def remember_all(
        self, notes: Iterable[str | Note], *, scope: Scope = "private"
    ) -> list[Note]:
        """Up to 10,000, in one transaction."""
        if isinstance(notes, str | Note):
            raise TypeError("remember_all takes a list: for one note, write remember(note)")
        return await self._add("remember", self._caller(), scope, notes)

    async def correct(
        self, note: str | Note, *, replaces: str | None = None, scope: Scope = "private"
    ) -> Note:
        """Remember it in place of the note with that id, or else of the lesson it contradicts."""
        choice: Choice = partial(contradicted, surely=False)
        if replaces is not None:
            scope = (old := await self.get(replaces)).scope
            choice = lambda *_: [old]  # noqa: E731
        return (await self._add("correct", self._caller(), scope, [note], choice))[0]

    async def update(self, id: str, **changes: Any) -> Note:
        """Replace any of a note's fields up to `expires`."""
        if unknown := [name for name in changes if name not in _EDITABLE]:
            raise TypeError(f"update changes {', '.join(_EDITABLE)}; not {unknown[0]}")
        old = await self.get(id)
        stale: dict[str, Any] = {"summary": ""} if changes.get("text", old.text) != old.text else {}
        caller, note = self._caller(), attrs.evolve(old, **stale | changes)
        (collection := self._to_write(caller, old.scope)).refuse_secrets(note)
        note = await summarised(note, self._summariser)
        write = partial(collection.write, changed=[note], unless_changed=old)
        kept: list[Note] = await once(caller, "memory.update", {"note": note}, list[Note], write)
        return kept[0] if kept else await self.update(id, **changes)

    async def forget(self, id: str) -> None:
        caller, note = self._caller(), await self.get(id)
        write = partial(self._to_write(caller, note.scope).write, removed=[id])
        await once(caller, "memory.forget", {"id": id}, list[Note], write)

    async def get(self, id: str) -> Note:
        """Raises `LookupError`, also for a note that the caller may not see."""
        if not isinstance(id, str):
            raise TypeError(f"a note is named by its id, as in note.id, not by {id!r:.100}")

        async def read(collections: list[Collection]) -> list[Note]:
            return [note for each in collections if (note := await each.get(id))]

        if not (found := await self._read("get", {"id": id}, None, list[Note], read)):
            raise LookupError(f"there is no note {id!r:.100} here: was it forgotten or corrected?")
        note: Note = found[0]
        return note

    async def search(
        self,
        query: str,
        limit: int = 10,
        *,
        scope: Scope | None = None,
        tags: str | Iterable[str] = (),
        kinds: Iterable[Kind] = (),
    ) -> list[Note]:
        """The best first, with all the `tags` and of one of the `kinds`."""
        if not isinstance(query, str):
            raise TypeError(f"a query is text, not {query!r:.100}")
        if len(query) > _LONGEST_QUERY:
            query = f"{query[: _LONGEST_QUERY // 2]} {query[-_LONGEST_QUERY // 2 :]}"
        probe = _probe(query, limit, kinds, tags)
        given = {"query": probe.query, "limit": limit, "tags": probe.tags, "kinds": probe.kinds}
        found: list[Note] = await self._read(
            "search", given, scope, list[Note], partial(self._search, probe)
        )
        return found

    async def notes(
        self,
        limit: int = 100,
        *,
        after: str = "",
        scope: Scope | None = None,
        tags: str | Iterable[str] = (),
        kinds: Iterable[Kind] = (),
    ) -> list[Note]:
        """The oldest first. For the next page, `after` is the id of the last."""
        probe = _probe("", limit, kinds, tags)

        async def read(collections: list[Collection]) -> list[Note]:
            found = [note for each in collections for note in await _first(each, after, probe)]
            return sorted(found, key=lambda note: note.id)[:limit]

        given = {"limit": limit, "after": after, "tags": probe.tags, "kinds": probe.kinds}
        found: list[Note] = await self._read("notes", given, scope, list[Note], read)
        return found

    async def conflicts(self, *, scope: Scope | None = None) -> list[tuple[Note, Note]]:
        """Pairs of lessons in one scope that seem to contradict each other, the older first."""

        async def read(collections: list[Collection]) -> list[tuple[Note, Note]]:
            return [pair for each in collections for pair in await each.conflicts()]

        found: list[Any] = await self._read("conflicts", {}, scope, list[tuple[Note, Note]], read)
        return found

    async def reembed(self) -> int:
        """Embed each note, in every scope, that lacks this model's vector. Returns how many."""
        if (embedder := self._embedder) is None:
            raise ValueError("this Memory has no embedder")
        caller = self._caller()

        async def work(_: Commit) -> int:
            count, [sample] = 0, await embedder._vectors(["size"])
            session = records_of(caller.runtime).session
            async for page in Pages(session, kinds.MEMORY, kinds.EDITION, list):
                for record in page:
                    count += await self._of(caller, record.key).reembed(embedder, len(sample))
            self._has_warned.clear()
            return count

        return await once(caller, "memory.reembed", {}, int, work)

    async def export_lessons(
        self, file: str | os.PathLike[str], *, scope: Scope = "private"
    ) -> int:
        """Write a Markdown file, and say how many lessons it has."""
        caller = self._caller()
        work = partial(lesson_files.export, self._of(caller, caller.owner(scope)), file)
        given = {"file": os.fspath(file), "scope": scope}
        return await once(caller, "memory.export_lessons", given, int, lambda _: work())

    async def import_lessons(
        self, file: str | os.PathLike[str], *, scope: Scope = "private", prune: bool = False
    ) -> int:
        """Take over such a file, whole or not at all. `prune` forgets the lessons that it lacks.

        Raises `ValueError` with the line of each entry that cannot be read.
        """
        caller = self._caller()
        work = partial(lesson_files.take_over, self._to_write(caller, scope), file, prune)
        given = {"file": os.fspath(file), "scope": scope, "prune": prune}
        return await once(caller, "memory.import_lessons", given, int, work)

    async def feedback(
        self, run: str | Result[Any], feedback: Feedback, *, scope: Scope | None = None
    ) -> Note | None:
        """Attach it to a run of the trace, and return the lesson or example that it has become.

        That goes to the run's session; or, if it had none, to the private scope of its agent.
        """
        caller = self._caller()
        if scope == "global":
            self._to_write(caller, scope)
        case = await attach(caller, run, feedback)
        if (note := lesson_from(case, feedback)) is None:
            return None
        subject = Caller(caller.runtime, case.actor, case.session)
        scope = scope or ("private" if case.session is None else "session")
        choice = partial(contradicted, surely=True) if feedback.text else None
        [kept] = await self._add(
            "learn", caller if scope == "global" else subject, scope, [note], choice
        )
        return kept

    async def _add(
        self,
        verb: str,
        caller: Caller,
        scope: Scope,
        notes: Iterable[str | Note],
        supersedes: Choice | None = None,
    ) -> list[Note]:
        collection = self._to_write(caller, scope)
        new = [it if isinstance(it, Note) else Note(it) for it in islice(notes, _MOST_AT_ONCE + 1)]
        if len(new) > _MOST_AT_ONCE:
            raise ValueError(f"remember_all takes at most {_MOST_AT_ONCE:,} notes at once")
        for note in new:
            collection.refuse_secrets(note)
        new = [await summarised(note, self._summariser) for note in new]
        write = partial(collection.write, new=new, supersedes=supersedes)
        given = {"notes": new, "scope": scope}
        kept: list[Note] = await once(caller, f"memory.{verb}", given, list[Note], write)
        return kept

    async def _read(
        self,
        verb: str,
        arguments: dict[str, Any],
        scope: Scope | None,
        returns: Any,
        read: Callable[[list[Collection]], Awaitable[Any]],
    ) -> Any:
        caller = self._caller()
        owners = caller.owners().values() if scope is None else [caller.owner(scope)]
        work = partial(read, [self._of(caller, owner) for owner in owners])
        given = arguments | {"scope": scope}
        return await once(caller, f"memory.{verb}", given, returns, lambda _: work())

    async def _search(self, probe: Probe, collections: list[Collection]) -> list[Note]:
        runtime, embedder, pool, stale = self._caller().runtime, self._embedder, Pool(), 0
        if embedder is not None and probe.query.strip():
            [vector] = await vectors_of(embedder, [probe.query], is_query=True)
            probe = attrs.evolve(probe, vector=vector, floor=embedder.floor)
        for collection in collections:
            found, without = await collection.gather(probe)
            pool.add(found)
            stale += without
        if embedder is not None and stale and runtime.id not in self._has_warned:
            self._has_warned.clear()
            self._has_warned.add(runtime.id)
            advice = "so only their words find them: await memory.reembed()"
            warn("stale", f"{stale:,} notes have no vector of {embedder.name}, {advice}")
        return await runtime.service(catalogue_for).work(
            len(pool.entries), partial(best_of, pool, probe)
        )

    def _of(self, caller: Caller, owner: str) -> Collection:
        return Collection(caller.runtime, owner, self._embedder, self._capacity)

    def _to_write(self, caller: Caller, scope: Scope) -> Collection:
        if scope == "global" and (self._writer is None or caller.actor != self._writer):
            writer = self._writer or "the actor that Memory(writer=...) names"
            raise ScopeError(f"the global scope is read-only, except for {writer}")
        return self._of(caller, caller.owner(scope))


def _probe(query: str, limit: int, kinds: Iterable[Kind], tags: str | Iterable[str]) -> Probe:
    check_count("limit", limit)
    if limit > _MOST_FOUND:
        raise ValueError(f"limit is at most {_MOST_FOUND:,}")
    wanted: tuple[Any, ...] = (kinds,) if isinstance(kinds, str) else tuple(kinds)
    for kind in wanted:
        check_choice("kinds", kind, NOTE_KINDS)
    return Probe(query, limit, wanted, tags_from(tags))


async def _first(collection: Collection, after: str, probe: Probe) -> list[Note]:
    found: list[Note] = []
    async for page in collection.pages(after):
        if len(found := found + list(filter(probe.admits, page))) >= probe.limit:
            break
    return found

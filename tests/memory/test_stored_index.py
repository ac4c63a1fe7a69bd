"""The search index in a SQLite file."""

import shutil

import anyio
import pytest
from anyio import to_thread

import format_1_checks
from actorkit import open_system
from actorkit.memory import Memory, Note
from remembering import Topics, anns, texts
from search_contract import *  # noqa: F403
from search_contract import RECEIPT, Pictures, photo
from stored import Clerk, clerk, sql

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]

TABLES = ("unindexed_notes", "indexed_notes", "note_occurrences", "note_vectors", "note_totals")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "agents.db"


def index_of(file):
    sql(file, "INSERT INTO note_words (note_words, rank) VALUES ('integrity-check', 1)")
    return {table: rows for table in TABLES if (rows := sql(file, f"SELECT * FROM {table}"))}


async def test_a_later_system_searches_without_indexing_anything(store):
    async with anns(store, embedder=Topics()) as memory:
        await memory.remember_all(["my cat", "my car"])
    before = index_of(store)
    assert (len(before["indexed_notes"]), "unindexed_notes" in before) == (2, False)
    async with anns(store, embedder=Topics()) as memory:
        assert texts(await memory.search("kitten") + await memory.search("cars", 1)) == [
            "my cat",
            "my car",
        ]
    assert index_of(store) == before


async def test_a_store_of_the_first_release_is_indexed_once(store):
    shutil.copy(format_1_checks.FILE, store)
    notes = "SELECT owner, key, data ->> 'text' FROM records WHERE kind = 'note' ORDER BY 1, 2"
    stored, indexes = sql(store, notes), []
    for _ in range(2):
        async with open_system(store=store) as system:
            for owner, id, text in stored:
                if owner.startswith("/session/"):
                    view = Memory().view(system, session=owner.split('"')[1])
                else:
                    view = Memory().view(system, actor=owner.removeprefix("/"))
                found = await view.search(f"{text} {(await view.get(id)).title}")
                assert id in [note.id for note in found]
        indexes.append(index_of(store))
    assert indexes[0] == indexes[1]
    assert len(indexes[0]["indexed_notes"]) == len(stored) > 0
    assert sql(store, notes) == stored


async def test_a_program_without_memory_gets_no_index(store):
    async with open_system(store=store) as system:
        await (await clerk(system)).ask(Clerk.add, 1)
        await system.purge("nobody")
        assert sql(store, "SELECT name FROM sqlite_master WHERE sql LIKE '%note%'") == []
        memory = Memory().view(system, actor="ann")
        await memory.forget((await memory.remember_all(["my cat", "my car"]))[0].id)
        assert texts(await memory.search("cat car")) == ["my car"]


async def test_memory_and_commits_go_on_while_all_shared_threads_are_busy(store):
    limiter = to_thread.current_default_thread_limiter()
    async with open_system(store=store) as system:
        ref, memory = await clerk(system), Memory().view(system, actor="ann")
        tokens, limiter.total_tokens = limiter.total_tokens, 1
        try:
            await limiter.acquire_on_behalf_of(tool := object())
            with anyio.fail_after(30):
                await memory.remember("my cat")
                assert await ref.ask(Clerk.add, 1) == 1
        finally:
            limiter.release_on_behalf_of(tool)
            limiter.total_tokens = tokens


async def test_the_journal_does_not_copy_attachments(store):
    memory, scan = Memory(), photo("x" * 100_000)

    async def work(self):
        note = await memory.remember(Note("A scan", attachment=scan))
        notes = [note, *await memory.search("scan"), *await memory.notes()]
        notes.append(await memory.update(note.id, tags="old"))
        notes.append(await memory.correct("The first scan", replaces=note.id))
        await memory.remember("A write stores the earlier steps")
        assert [it.attachment.data for it in notes] == [scan.data] * 5
        return sql(store, "SELECT kind FROM records WHERE length(data) > 100000")

    async with open_system(store=store) as system:
        assert await (await clerk(system, work)).ask(Clerk.work) == [("note file",)]


async def test_a_note_that_was_stored_but_not_indexed_is_found(store):
    """A kill between the two transactions leaves the file in this state."""
    async with anns(store) as memory:
        await memory.remember("my cat")
    sql(store, """UPDATE records SET data = '{"text": "my car"}' WHERE kind = 'note'""")
    async with anns(store) as memory:
        assert (await memory.search("cat"), texts(await memory.search("car"))) == ([], ["my car"])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["forget", "erase", "purge", "expire"])
async def test_nothing_of_a_deleted_note_is_left_in_the_index(store, how):
    async with open_system(store=store) as system:
        memory = Memory(embedder=Topics(), image_embedder=Pictures()).view(system, actor="ann")
        note = await memory.remember(Note("my cat Zanzibar", attachment=photo("cat"), tags="pets"))
        assert len(index_of(store)) == 4
        if how == "forget":
            await memory.forget(note.id)
        elif how == "expire":
            await memory.update(note.id, expires=system.now() + 0.01)
            await anyio.sleep(0.02)
        else:
            await getattr(system, how)("ann")
    async with open_system(store=store) as system:  # Its first write deletes expired records.
        await (
            Memory()
            .view(system, actor="bob")
            .forget((await Memory().view(system, actor="bob").remember("other")).id)
        )
    assert index_of(store) == {}
    assert sql(store, "SELECT kind FROM records WHERE owner = 'ann'") == []


async def test_purge_leaves_no_token_in_the_file(store, tmp_path):
    def contents():
        return b"".join(path.read_bytes() for path in tmp_path.iterdir())

    async with open_system(store=store) as system:
        ann, bob = (Memory().view(system, actor=name) for name in ("ann", "bob"))
        await ann.remember("Zanzibar")
        await bob.remember("Madagascar")
        [(tokens,)] = sql(store, "SELECT tokens FROM indexed_notes WHERE owner = 'ann'")
        # FTS5 leaves out the start that a token shares with the token before it.
        traces = [b"anzibar", *(token[4:].encode() for token in tokens.split())]
        assert all(trace in contents() for trace in traces)
        await system.purge("ann")
        assert [trace for trace in traces if trace in contents()] == []
        assert texts(await bob.search("Madagascar")) == ["Madagascar"]


async def test_a_turn_that_runs_again_gets_the_attachment_that_it_found(store):
    memory, seen, found = Memory(), [], anyio.Event()

    async def work(self, _):
        await memory.remember(Note("The stay in Leeds", attachment=RECEIPT))
        seen.extend((it.count, it.attachment.data) for it in await memory.search("Leeds"))
        found.set()
        await anyio.sleep(60 if len(seen) == 1 else 0)

    for _ in range(2):
        found = anyio.Event()
        with anyio.CancelScope() as scope:
            async with open_system(store=store) as system:
                ref = await clerk(system, work)
                await ref.options(message_id="one").tell(Clerk.work, "")
                await found.wait()
                scope.cancel()
    assert seen == [(1, RECEIPT.data)] * 2

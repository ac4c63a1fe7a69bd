"""Searching notes without a database, attachments, and reranking."""

import subprocess
import sys
import threading

import anyio
import pytest

from actorkit import MemoryStore, open_system
from actorkit.agents import Agent, ScriptedModel
from actorkit.memory import Memory, Note, Recall, Reranker
from actorkit.memory.search import sqlite as catalogues
from actorkit.testing import explore
from remembering import anns, texts
from search_contract import *  # noqa: F403
from search_contract import RECEIPT, Pictures, fact, photo

pytestmark = pytest.mark.anyio


@pytest.fixture
def store():
    return MemoryStore()


class Prefers(Reranker):
    """A stand-in that gives a point to each text that has its word."""

    def __init__(self, word, **options):
        super().__init__("prefers", retry=None, **options)
        self.word, self.seen = word, []

    async def score(self, query, texts):
        self.seen.append((query, texts))
        return [self.word in text for text in texts]


FEES = [f"fee {'and so forth ' * it}w{it}." for it in range(30)]


async def test_a_reranker_lifts_a_match_from_beyond_the_limit_but_not_from_beyond_its_depth():
    for word, first in (("w15.", FEES[15]), ("w25.", FEES[0])):
        async with anns(reranker=(reranker := Prefers(word, depth=20))) as memory:
            await memory.remember_all(FEES)
            assert texts(await memory.search("fee", 1)) == [first]
            assert reranker.seen == [("fee", FEES[:20])]
            assert texts(await memory.search("fee", 30))[20:] == FEES[20:]


@pytest.mark.parametrize("scores", [ConnectionError("away"), [1], [float("nan")] * 30, None])
async def test_a_search_keeps_its_first_order_if_the_reranker_fails(scores, caplog):
    class Broken(Reranker):
        async def score(self, query, texts):
            if isinstance(scores, Exception):
                raise scores
            return scores

    async with anns(reranker=Broken("broken", retry=None)) as memory:
        await memory.remember_all(FEES)
        assert texts(await memory.search("fee", 3)) == FEES[:3]
    assert "a search is not reranked" in caplog.text


def test_bad_models_and_attachments_are_refused():
    with pytest.raises(TypeError, match="takes a Reranker"):
        Memory(reranker="a name")
    with pytest.raises(TypeError, match="takes an ImageEmbedder"):
        Memory(image_embedder="a name")
    with pytest.raises(TypeError, match="pass it as image_embedder"):
        Memory(embedder=Pictures())
    for depth in (0, 1001):
        with pytest.raises(ValueError, match="depth"):
            Prefers("word", depth=depth)
    with pytest.raises(TypeError, match="from_path"):
        Note("A bill", attachment="bill.pdf")


@pytest.mark.slow
async def test_one_call_reads_a_limited_amount_of_attachments():
    async with anns() as memory:
        await memory.remember_all(
            Note(f"scan {it}", attachment=photo(it * 15_000_000)) for it in "xyz"
        )
        found = await memory.search("scan")
        assert [note.attachment.has_data for note in found] == [True, True, False]
        with pytest.raises(ValueError, match="lacks its content"):
            await memory.remember(Note("A copy", attachment=found[2].attachment))
        assert len((await memory.get(found[2].id)).attachment.data) == 15_000_000


async def test_an_image_expires_with_its_note(store):
    async with open_system(store=store) as system:
        memory = Memory(image_embedder=Pictures()).view(system, actor="ann")
        await memory.remember(fact("Monday", attachment=photo("cat"), expires=system.now() + 5))
        assert texts(await memory.search("kitten")) == ["Monday"]
        await anyio.sleep(6)
        assert await memory.search("kitten") == []


@pytest.mark.real_time
async def test_an_attachment_survives_the_file_of_lessons(tmp_path):
    async with anns() as memory:
        note = await memory.remember(Note("Keep the bill", attachment=RECEIPT))
        await memory.export_lessons(file := tmp_path / "lessons.md")
        file.write_text(file.read_text().replace("Keep the bill", "File the bill"))
        await memory.import_lessons(file)
        edited = await memory.get(note.id)
    assert (edited.text, edited.attachment.data) == ("File the bill", RECEIPT.data)


async def test_more_scopes_than_are_kept_in_memory():
    async with open_system(trace=None) as system:
        views = [Memory().view(system, actor=f"user{it}") for it in range(1010)]
        for number, view in enumerate(views):
            await view.remember(f"number {number}")
        for number in (0, 1, 500, 1009):
            assert texts(await views[number].search("number")) == [f"number {number}"]


@pytest.mark.real_time
@pytest.mark.parametrize("reason", ["erased", "evicted"])
async def test_the_copy_of_a_large_scope_is_deleted_in_a_thread(store, monkeypatch, reason):
    def apply_and_watch(changes, connection):
        threads.extend(threading.current_thread() for it in changes[:1] if it.owner == "ann")
        apply(changes, connection)

    apply, threads = catalogues.apply_changes, []
    monkeypatch.setattr(catalogues, "_MAX_SCOPES", 1)
    async with open_system(store=store) as system:
        ann, bob = (Memory().view(system, actor=name) for name in ("ann", "bob"))
        await ann.remember_all(f"entry w{it}" for it in range(300))
        assert await ann.search("entry")
        monkeypatch.setattr(catalogues, "apply_changes", apply_and_watch)
        if reason == "erased":
            await system.erase("ann")
            assert await ann.search("entry") == []
        else:
            await bob.remember("entry")
            assert await bob.search("entry")
    assert threads
    assert threading.current_thread() not in threads


async def test_recall_does_not_read_the_content_of_attachments(store):
    class Watched(Memory):
        async def search(self, *args, **options):
            found.extend(notes := await super().search(*args, **options))
            return notes

    watched, found = Watched(), []

    class Support(Agent):
        memory = (Recall(watched),)

    model = ScriptedModel(lambda request: request.messages[0].text)
    async with open_system(store=store) as system:
        view = watched.view(system, actor="support")
        await view.remember(Note("The stay in Leeds", attachment=RECEIPT))
        support = await system.spawn(lambda: Support(model), name="support")
        assert RECEIPT.name in (await support.ask(Support.run, "Leeds")).output
        await view.search("Leeds")
    assert [note.attachment.has_data for note in found] == [False, True]


def test_a_large_scope_is_searched_in_a_simulation():
    async def scenario(sim):
        async with anns() as memory:
            await memory.remember_all(f"entry w{it}" for it in range(1200))
            assert texts(await memory.search("entry w77", 1)) == ["entry w77"]
        finished.append(True)

    finished = []
    explore(scenario, runs=2)
    assert len(finished) >= 2


def test_memory_imports_neither_agents_nor_a_model_library():
    heavy = "{'actorkit.agents', 'torch', 'numpy'}"
    code = f"import sys, actorkit.memory; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"

"""What a search of notes does with every store. Import it beside a fixture `store`."""

from datetime import UTC, datetime

import pytest

from actorkit import DataError, Semaphore, open_system
from actorkit.agents import Attachment
from actorkit.memory import ImageEmbedder, Memory, Note, Session
from remembering import Topics, anns, texts

RECEIPT = Attachment(b"%PDF the total is 12 euros", "application/pdf", name="hotel-bill.pdf")


class Pictures(ImageEmbedder):
    """A stand-in that reads an image's bytes as text. A real model is in tests/servers."""

    def __init__(self, name="pictures"):
        super().__init__(name, retry=None)
        self.topics = Topics()

    async def embed(self, texts, *, is_query):
        return await self.topics.embed(texts, is_query=is_query)

    async def embed_image(self, data, media_type):
        return (await self.topics.embed([data.decode()], is_query=False))[0]


def photo(of):
    return Attachment(of if isinstance(of, bytes) else of.encode(), "image/png")


def fact(text, **fields):
    return Note(text, kind="note", **fields)


async def test_a_word_of_one_character_is_found_in_a_sentence(store):
    cases = {
        "我能吃虾吗": "用户对虾过敏",
        "猫を飼っていますか": "妹は猫が好きです",
        "집은 어디예요": "주말에는 집에 있어요",
        "แพ้กุ้งไหม": "ลูกค้าแพ้กุ้ง",
        "បង្គា": "អតិថិជនមិនញ៉ាំបង្គាទេ",
    }
    async with anns(store) as memory:
        await memory.remember_all([*cases.values(), "我的车很老", "他能来吗", "ฝนตก"])
        for query, note in cases.items():
            assert texts(await memory.search(query)) == [note]


@pytest.mark.slow
async def test_the_exact_match_comes_before_8000_partial_matches(store):
    async with anns(store) as memory:
        await memory.remember("refund policy")
        await memory.remember_all(f"{('refund', 'policy')[it % 2]} {it}" for it in range(8000))
        assert texts(await memory.search("refund policy"))[0] == "refund policy"
        assert (await memory.remember("Refund policy!")).count == 2


FILLER = " ".join(f"filler{it}" for it in range(30))


@pytest.mark.parametrize(
    ("query", "best", "others"),
    [
        ("refund policy", "refund policy", ["the refund policy of shop {}"]),
        ("refund policy", f"refund {FILLER * 20} policy", ["refund {}", "policy {}"]),
        ("red wool hat", "red wool hat", ["red wool {}", "wool hat {}", "red hat {}"]),
        ("refund", "refund refund refund one", ["refund two {}"]),
        ("refund policy zebra", "zebra", ["refund policy {}"]),
    ],
    ids=["shortest", "long", "three words", "repeated", "rare word"],
)
@pytest.mark.parametrize("kind", ["lesson", "note"])
@pytest.mark.slow
async def test_the_best_match_is_first_however_old_it_is(store, query, best, others, kind):
    async with anns(store) as memory:
        await memory.remember(Note(best, kind=kind))
        await memory.remember_all(
            Note(text.format(it), kind=kind) for it in range(200) for text in others
        )
        assert texts(await memory.search(query, 1)) == [best]


async def test_neighbours_that_share_out_the_words_do_not_hide_the_exact_match(store):
    async with anns(store) as memory:
        others = (f"{('refund', 'policy')[it % 2]} {it} {FILLER}" for it in range(200))
        await memory.remember_all(fact(it, source="chat") for it in ("refund policy", *others))
        assert texts(await memory.search("refund policy", 1)) == ["refund policy"]


async def test_a_date_finds_its_note_among_many_that_match_as_well(store):
    def on(month, text):
        return fact(text, time=datetime(2025, month, 3, tzinfo=UTC))

    async with anns(store, embedder=Topics()) as memory:
        await memory.remember(on(5, "We washed the cat and the car"))
        await memory.remember_all(on(9, f"We washed cat w{it}") for it in range(200))
        for query in ("washed in May", "washed on 3 May, 2025", "kitten 2025-05"):
            assert texts(await memory.search(query, 1)) == ["We washed the cat and the car"]
        assert await memory.search("washed in May", kinds=["lesson"]) == []


@pytest.mark.parametrize("start", ["User", "User:"])
@pytest.mark.parametrize("kind", ["lesson", "note"])
async def test_a_common_first_word_does_not_bury_a_better_match(store, start, kind):
    allergy, order = "The user is allergic to shrimp", "Refund for ORD-7777 was paid"
    async with anns(store) as memory:
        await memory.remember_all(Note(it, kind=kind) for it in (allergy, order))
        await memory.remember_all(fact(f"{start} likes dish{it}") for it in range(25))
        await memory.remember_all(
            fact(f"Order ORD-{1000 + it} arrived late", source=f"t{it // 4}") for it in range(200)
        )
        assert texts(await memory.search("book a table for the allergic user", 1)) == [allergy]
        assert texts(await memory.search("where is my order ORD-7777?", 1)) == [order]
        for number in range(1100, 1104):
            [found] = await memory.search(f"where is my order ORD-{number}?", 1)
            assert str(number) in found.text


async def test_what_the_named_speaker_said_comes_before_an_equal_match(store):
    async with anns(store) as memory:
        await memory.remember_all(map(fact, ["Ann: the cat, Bob", "Bob: the cat, Ann", "Ann: hi"]))
        assert texts(await memory.search("Bob's cat", 1)) == ["Bob: the cat, Ann"]
        found = texts(await memory.search("Ann's cat"))
        assert found == ["Ann: the cat, Bob", "Bob: the cat, Ann", "Ann: hi"]


@pytest.mark.parametrize("query", ["wifi", "what is the wifi code", "wifi or parking"])
@pytest.mark.parametrize("position", range(4))
async def test_a_neighbour_that_does_not_match_stays_below_the_match(store, query, position):
    lines = [f"{it} {FILLER}" for it in ("Hours", "Lunch", "Visitors", "Dogs")]
    lines.insert(position, "Wifi password: hunter2")
    async with anns(store) as memory:
        await memory.remember_all(fact(it, source="handbook") for it in lines)
        await memory.remember(f"Parking {FILLER}")
        found = [note.text for note in await memory.search(query) if note.source]
    assert (found[0], len(found)) == (
        "Wifi password: hunter2",
        3 + min(position, 2) - position // 3,
    )


async def test_an_old_lesson_is_merged_and_corrected_among_many_like_it(store):
    async with anns(store) as memory:
        old = await memory.remember("Deploy on Fridays")
        await memory.remember_all(
            f"Deploy service{it} of team{it} to region{it} on Fridays" for it in range(300)
        )
        await memory.remember_all(fact("Deploy on Fridays", source=str(it)) for it in range(20))
        assert (await memory.remember("deploy on fridays")).id == old.id
        assert (await memory.correct("Never deploy on Fridays")).supersedes == (old.text,)


async def test_examples_with_one_answer_are_merged_only_by_their_task(store):
    def example(task):
        return Note("Yes", kind="example", title=f"Is {task} allowed?")

    async with anns(store) as memory:
        stored = await memory.remember_all(map(example, [*range(30), 0]))
        assert (stored[-1].id, stored[-1].count) == (stored[0].id, 2)
        assert (await memory.remember(example(20))).id == stored[20].id
        assert len(await memory.notes()) == 30


async def test_other_scopes_neither_appear_nor_change_the_order(store):
    async with open_system(store=store) as system:
        ann, bob = (Memory().view(system, actor=name) for name in ("ann", "bob"))
        await ann.remember_all(["zebra", *(f"refund policy {it}" for it in range(100))])
        await bob.remember_all(f"zebra {it}" for it in range(1000))
        assert texts(await ann.search("refund policy zebra", 1)) == ["zebra"]
        assert texts(await ann.search("zebra")) == ["zebra"]


@pytest.mark.slow
async def test_filters_and_deletions_do_not_use_up_the_candidates(store):
    async with anns(store, embedder=Topics()) as memory:
        await memory.remember(fact("a cat and a car, some time ago", tags=["old", "a b"]))
        await memory.remember_all(f"rain {it}" for it in range(400))
        cats = await memory.remember_all(f"cat {it}" for it in range(80))
        for query in ("cat", "kitten"):
            for options in ({"tags": ["OLD", "a b"]}, {"kinds": ["note", "example"]}):
                assert len(await memory.search(query, **options)) == 1
        for note in cats:
            await memory.forget(note.id)
        assert texts(await memory.search("kitten")) == ["a cat and a car, some time ago"]


async def test_a_note_keeps_its_attachment_through_every_change(store):
    async with anns(store) as memory:
        note = await memory.remember(Note("The stay in Leeds", attachment=RECEIPT))
        for query in ("Leeds", "hotel"):
            [found] = await memory.search(query)
            assert (found, found.attachment.data) == (note, RECEIPT.data)
        await memory.update(note.id, text="The stay in York", expires=4e9)
        assert (await memory.remember(Note("the stay in york", attachment=RECEIPT))).count == 2
        [kept] = await memory.notes()
        assert (kept.attachment.data, kept.attachment.name) == (RECEIPT.data, RECEIPT.name)
        await memory.update(note.id, attachment=photo("a bed"))
        assert (await memory.get(note.id)).attachment.data == b"a bed"
        assert (await memory.update(note.id, attachment=None)).attachment is None
        assert await memory.search("hotel") == []


async def test_one_text_with_different_attachments_makes_different_notes(store):
    files = [None, photo("one"), photo("two"), Attachment.from_url("https://example.com/a.png")]
    async with anns(store) as memory:
        await memory.remember_all(Note("A photo", attachment=it) for it in files * 2)
        assert [note.attachment for note in await memory.notes()] == files


async def test_a_merge_keeps_the_name_of_the_attachment(store):
    unnamed = Attachment(RECEIPT.data, "application/pdf")
    async with anns(store) as memory:
        for file in (unnamed, RECEIPT, unnamed):
            merged = await memory.remember(Note("The stay", attachment=file))
        assert (merged.count, merged.attachment.data) == (3, RECEIPT.data)
        assert [it.attachment.name for it in await memory.search("hotel")] == [RECEIPT.name]


async def test_a_correction_in_plain_text_changes_only_the_text(store):
    fields = {"tags": ("bill",), "source": "trip", "expires": 4e9, "attachment": RECEIPT}
    async with anns(store) as memory:
        old = await memory.remember(fact("90 euros", **fields))
        new = await memory.correct("95 euros", replaces=old.id)
        [kept] = await memory.notes()
    assert (
        new == kept == fact("95 euros", id=new.id, time=new.time, supersedes=(old.text,), **fields)
    )
    assert new.attachment.data == kept.attachment.data == RECEIPT.data


async def test_a_snapshot_holds_the_attachments(store):
    async with open_system(store=store) as system:
        one, two = (Memory().view(system, session=id) for id in ("one", "two"))
        await one.remember(Note("The stay", attachment=RECEIPT), scope="session")
        await Session(system, "two").restore(await Session(system, "one").snapshot())
        await Session(system, "one").erase()
        assert await one.search("stay") == []
        assert [it.attachment.data for it in await two.search("stay")] == [RECEIPT.data]


async def test_an_attachment_with_a_secret_is_refused(store):
    async with anns(store) as memory, Semaphore.of(["a-lent-key-123"]) as key:
        with pytest.raises(DataError):
            await memory.remember(Note("A screenshot", attachment=photo(key)))
        assert await memory.notes() == []


async def test_an_image_is_found_by_what_it_shows(store, caplog):
    async with open_system(store=store) as system:
        memory = Memory(image_embedder=Pictures()).view(system, actor="ann")
        cat, car, *_ = await memory.remember_all(
            [
                Note("Monday", attachment=photo("cat"), tags="pets"),
                Note("Tuesday", attachment=photo("car")),
                Note("Damaged", attachment=photo(b"\xff")),
                "Feed the kitten",
            ]
        )
        assert "an image is found only by its note's text" in caplog.text
        assert sorted(texts(await memory.search("kitten"))) == ["Feed the kitten", "Monday"]
        assert await memory.search("kitten engine", tags="pets") == [cat]
        await memory.update(car.id, attachment=photo("rain"))
        await memory.forget(cat.id)
        assert texts(await memory.search("cat car umbrella")) == ["Tuesday"]

        changed = Memory(image_embedder=Pictures("other")).view(system, actor="ann")
        assert await changed.search("umbrella") == []
        assert (await changed.reembed(), await changed.reembed()) == (1, 0)
        assert [it.attachment.data for it in await changed.search("umbrella")] == [b"rain"]

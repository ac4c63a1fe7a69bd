"""Lessons in Markdown."""

import pytest

from actorkit.memory import Note
from remembering import anns, texts

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]

CLEAN = """# Lessons

## Deploys

- tags: ops, db
- time: 2026-05-08

Back up first.

```sh
## not a heading
```

## 备份

每天都要备份
"""


async def imported(file, data):
    file.write_bytes(data)
    async with anns() as memory:
        await memory.import_lessons(file)
        await memory.import_lessons(file)
        return [
            (it.title, it.text, it.tags, it.count, it.tags and it.time)
            for it in await memory.notes()
        ]


async def test_a_file_reads_the_same_however_it_was_saved(tmp_path):
    expected = await imported(file := tmp_path / "lessons.md", CLEAN.encode())
    assert expected[0] == (
        "Deploys",
        "Back up first.\n\n```sh\n## not a heading\n```",
        ("ops", "db"),
        1,
        1778198400,
    )
    variants = [("\n", end) for end in ("\r\n", "\r", "  \n")]
    variants += [("## 备份", "# More\n## 备份")]
    variants += [("# Lessons", "\ufeff# Lessons"), ("- tags: ops, db", "* Tags :  OPS ,db,\n\n")]
    dates = (
        "2026/5/8",
        "8 May 2026",
        "may 8, 2026",
        "2026-05-08T00:00:00Z",
        "2026-05-08 02:00+02:00",
    )
    for old, new in [*variants, *(("2026-05-08", date) for date in dates)]:
        assert await imported(file, CLEAN.replace(old, new).encode()) == expected, new


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"2026-05-08", b"05/08/2026", "line 6: '05/08/2026' is no date"),
        (b"- tags", b"- tag", "line 5: 'tag' is not one of"),
        ("要备份".encode(), b"\n- tags: late", "line 17: tags belongs between"),
        (b"- time", b"- tiem", "line 6: 'tiem' is not one of"),
        ("每天都要备份".encode(), b"", "line 14: a note's text must not be blank"),
        (b"heading\n```", b"heading", "line 10: this block of code is never closed"),
        (b"## Deploys", b"##Deploys", "line 3: a heading needs a space"),
        (b"first", b"f\xe9rst", "line 8: this is not UTF-8"),
        (CLEAN.encode(), b"Back up first.", "line 1: there is no lesson"),
    ],
)
async def test_an_entry_that_cannot_be_read_is_named_by_its_line(tmp_path, old, new, message):
    (file := tmp_path / "lessons.md").write_bytes(CLEAN.encode().replace(old, new))
    async with anns() as memory:
        with pytest.raises(ValueError, match=message):
            await memory.import_lessons(file)
        assert await memory.notes() == []


async def test_export_edit_and_import(tmp_path):
    awkward = [
        "- tags: not a field\n## nor a heading\n```",
        "\\## with a slash",
        "Ship on Monday",
        "Old",
    ]
    async with anns() as memory:
        before = await memory.remember_all(Note(text, source="a\nb") for text in awkward)
        file = tmp_path / "lessons.md"
        assert await memory.export_lessons(file) == 4
        await memory.import_lessons(file)
        assert await memory.notes() == before
        async with anns() as other:
            await other.import_lessons(file)
            assert texts(await other.notes()) == awkward
        text = file.read_text().replace("Monday", "Tuesday").rpartition("## Lesson")[0]
        file.write_text(f"{text}## New\nAdded by hand\n")
        await memory.import_lessons(file)
        assert texts(await memory.notes())[2:] == ["Ship on Tuesday", "Old", "Added by hand"]
        await memory.import_lessons(file, prune=True)
        assert texts(await memory.notes())[2:] == ["Ship on Tuesday", "Added by hand"]
        assert (await memory.search("Tuesday"))[0].id == before[2].id

import os
import re
from functools import partial

import pytest

from actorkit import MemoryStore, open_system
from actorkit.agents import Agent, ScriptedModel, Workspace
from agent_kit import by_step, call, results

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "secret.txt").write_text("the secret")
    return tmp_path / "work"


async def use(folder, *calls, tools=(), **options):
    model = ScriptedModel(by_step(*calls, "done"))
    await Agent(model, tools=[Workspace(folder, **options), *tools]).run("go")
    return results(model.requests[-1].messages)


async def test_an_agent_writes_lists_greps_and_reads_by_range(folder):
    shown = await use(
        folder / "new",
        call("list_files"),
        call("write_files", path="notes/a.txt", text="One\nTwo\n"),
        call("write_files", path="notes/a.txt", text="Three (3)\n", append=True),
        call("list_files"),
        call("grep_files", text="two | (3)"),
        call("read_files", path="notes/a.txt", start=2, lines=1),
        call("read_files", path="notes/a.txt", start=9),
        call("read_files", path="notes"),
    )
    assert shown[0] == "There are no files."
    assert shown[3:] == [
        "notes/a.txt (18 bytes)",
        "notes/a.txt:2: Two\nnotes/a.txt:3: Three (3)",
        "2: Two\n[It goes on at line 3.]",
        "The file ends before line 9.",
        "There is no file 'notes'.",
    ]


async def test_a_large_result_goes_to_a_file_that_can_be_searched_and_read(folder):
    async def dump() -> str:
        return "x" * 99_995 + "the needle" + "y" * 100_000

    def read(request):
        path = re.search(r"results/[\w-]+\.txt", request.messages[-1].text)[0]
        return [call("read_files", path=path), call("grep_files", text="THE NEEDLE")]

    preview, first_page, found = await use(folder, call("dump"), read, tools=[dump])
    assert len(preview) < 4200
    assert re.search(r"\[This line goes on at column 2\d{4}\.\]$", first_page)
    assert re.search(r":1: \[from column 99796\] x{200}the needle", found)
    assert [len(each.read_text()) for each in folder.glob("results/*")] == [200_005]


async def test_no_path_or_link_leads_outside(folder):
    secret = folder.parent / "secret.txt"
    (folder / "link").symlink_to(secret)
    (folder / "up").symlink_to(folder.parent)
    (folder / "dangling").symlink_to(folder.parent / "new.txt")
    (folder / "loop").symlink_to(folder / "loop")
    os.mkfifo(folder / "pipe")
    paths = [
        "../secret.txt",
        str(secret),
        "link",
        "up/secret.txt",
        "dangling",
        "a/../../secret.txt",
    ]
    paths += ["../work2/a", "loop/../link", "loop/../up/secret.txt", "pipe", "a\0b", "x" * 5000, ""]
    calls = [call("list_files"), call("list_files", folder="up"), call("grep_files", text="secret")]
    for path in paths:
        calls += [call("read_files", path=path), call("write_files", path=path, text="mine")]
        calls += [call("grep_files", text="secret", path=path)]
    shown = await use(folder, calls)
    assert not any("the secret" in text or text.startswith("Wrote") for text in shown)
    assert sorted(each.name for each in folder.parent.iterdir()) == ["secret.txt", "work"]
    assert secret.read_text() == "the secret"


async def test_writing_does_not_go_through_a_hard_link(folder):
    (folder / "twin").hardlink_to(folder.parent / "secret.txt")
    await use(folder, call("write_files", path="twin", text="mine", append=True))
    assert (folder.parent / "secret.txt").read_text() == "the secret"


@pytest.mark.parametrize(
    "saved", [b"Caf\xc3\xa9\nB\n", b"\xef\xbb\xbfCaf\xc3\xa9\r\nB", b"Caf\xc3\xa9\rB\r"]
)
async def test_documents_read_alike_however_they_were_saved(folder, saved):
    (folder / "a.md").write_bytes(saved)
    (folder / "b.bin").write_bytes(b"\0caf\xc3\xa9")
    calls = call("read_docs", path="a.md"), call("grep_docs", text="CAFÉ"), call("write_docs")
    read, found, written, binary = await use(
        folder, [*calls, call("read_docs", path="b.bin")], read_only=True, name="docs"
    )
    assert (read, binary) == ("1: Café\n2: B", "'b.bin' is not UTF-8 text.")
    assert found == "a.md:1: Café\n[1 files are not UTF-8 text, and may hold more: b.bin]"
    assert written.startswith("There is no tool")


async def test_the_members_of_a_family_do_not_share_files(folder):
    def script(request):
        return call("write_files", path=request.messages[0].text, text="x")

    model = ScriptedModel(by_step(script, call("list_files"), lambda it: it.messages[-1].text))
    async with open_system(store=MemoryStore()) as system:
        users = await system.family(partial(Agent, model, tools=[Workspace(folder)]), name="users")
        for key, name in (("ann", "a"), ("..", "b")):
            assert (await users[key].ask(Agent.run, name)).output == f"{name} (1 bytes)"
        assert len(list(folder.iterdir())) == 2


def test_a_missing_folder_of_documents_is_refused(folder):
    with pytest.raises(NotADirectoryError, match="nowhere is not a folder"):
        Workspace(folder / "nowhere", read_only=True)


async def test_appends_side_by_side_all_arrive(folder):
    (folder / "log").write_text("." * 1_000_000)
    await use(folder, [call("write_files", path="log", text=it, append=True) for it in "abcdefgh"])
    assert sorted((folder / "log").read_text().lstrip(".")) == [*"abcdefgh"]


async def test_lines_keep_their_numbers_and_a_long_list_has_pages(folder):
    (folder / "a.md").write_text(f"{'long ' * 999}\ncafe\u0301\n", "utf-8")
    for number in range(999):
        (folder / f"document-number-{number:03}.txt").touch()
    calls = call("grep_files", text="café"), call("list_files"), call("list_files", start=1000)
    found, first, last = await use(folder, calls)
    assert (found[:8], last) == ("a.md:2: ", "document-number-998.txt (0 bytes)")
    assert first.endswith(f"from start={len(first.splitlines())}.]")


@pytest.mark.parametrize("space", ["\xa0", "\u202f"])
async def test_a_typed_space_finds_a_word_processors_space(folder, space):
    (folder / "a.md").write_text(f"within 30{space}days", "utf-8")
    assert await use(folder, [call("grep_files", text="30 days")]) == [
        f"a.md:1: within 30{space}days"
    ]


async def test_hidden_and_read_only_files_are_left_alone(folder):
    (folder / ".env").write_text("KEY=1")
    (folder / "kept").touch(0o444)
    calls = call("read_files", path=".env"), call("write_files", path="kept", text="x")
    assert await use(folder, calls) == ["'.env' is hidden.", "'kept' is read-only."]

import sys
from functools import partial

import pytest

from actorkit import CommandResult, MemoryStore, open_system, run_command
from actorkit.agents import Agent, Approval, ScriptedModel, Workspace
from actorkit.testing import explore
from actorkit.trace import open_trace, replay
from agent_kit import by_step, call, results, running
from commands import Lifeline

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]

edit = partial(call, "edit_files", path="a.py")
grep = partial(call, "grep_files")


def sh(script):
    return call("run_command", command=["sh", "-c", script])


def echo(request):
    return " | ".join(results(request.messages))


async def use(folder, *calls, **options):
    model = ScriptedModel(by_step(*calls, "done"))
    await Agent(model, tools=[Workspace(folder, **options)]).run("go")
    return results(model.requests[-1].messages)


async def test_each_tool_is_opt_in(tmp_path):
    async def names(**options):
        model = ScriptedModel(["done"])
        await Agent(model, tools=[Workspace(tmp_path, **options)]).run("go")
        return [each.name for each in model.requests[0].tools]

    assert await names() == ["list_files", "grep_files", "read_files", "write_files"]
    assert (await names(edit=True, commands=True))[4:] == ["edit_files", "run_command"]
    assert (await names(commands=True, name="app"))[4:] == ["run_command_app"]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"read_only": True, "edit": True}, ValueError),
        ({"read_only": True, "commands": True}, ValueError),
        ({"skip": "build"}, TypeError),
        ({"commands": True, "approval": None}, TypeError),
        ({"commands": True, "command_timeout": -1}, ValueError),
        ({"commands": True, "env": ["CI"]}, TypeError),
    ],
)
def test_invalid_options_are_refused(tmp_path, options, error):
    with pytest.raises(error):
        Workspace(tmp_path, **options)


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "re2", None)
    with pytest.raises(ImportError, match=r"\[regex\]"):
        Workspace(tmp_path, regex=True)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"a\nb\nc\n", b"x\ny\nz\nc\n"),
        (b"\xef\xbb\xbfa\r\nb\r\nc", b"\xef\xbb\xbfx\r\ny\r\nz\r\nc"),
        (b"0\na\r\nb\rc\x0c\n", b"0\nx\r\ny\r\nz\rc\x0c\n"),
    ],
)
async def test_an_edit_keeps_line_ends_the_bom_and_the_mode(tmp_path, before, after):
    (file := tmp_path / "a.py").write_bytes(before)
    file.chmod(0o750)
    [shown] = await use(tmp_path, edit(old="a\nb", new="x\ny\nz"), edit=True)
    assert shown.startswith("Edited a.py in 1 place, at line ")
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (after, 0o750)


async def test_a_refused_edit_changes_nothing_and_says_what_to_do(tmp_path):
    (tmp_path / "a.py").write_text(text := "def f():\n\treturn 1\nx = 1\naaa\n")
    (tmp_path / "latin.py").write_bytes(b"caf\xe9")
    (tmp_path / "kept.py").touch(0o444)
    expected = {
        "more than once, at lines 2, 3": edit(old="1", new="2"),
        "more than once, at line 4": edit(old="aa", new="b"),
        "white space:\ndef f():\n\treturn 1": edit(old="def f():\n    return 1", new=""),
        "Leave out the line numbers": edit(old="3: x = 1", new="3: x = 2"),
        "made already": edit(old="x = 0", new="x = 1"),
        "Read the file again": edit(old="y", new="z"),
        "old is empty": edit(old="", new="z"),
        "are the same": edit(old="x", new="x"),
        "at most 16,000,000": edit(old="a", new="z" * 6_000_000, replace_all=True),
        "no file": edit(path="b.py", old="a", new="b"),
        "not UTF-8": edit(path="latin.py", old="c", new="b"),
        "read-only": edit(path="kept.py", old="a", new="b"),
        "outside": edit(path="../a.py", old="a", new="b"),
    }
    model = ScriptedModel([list(expected.values()), "done"], window=10**8)
    await Agent(model, tools=[Workspace(tmp_path, edit=True)]).run("go")
    for part, shown in zip(expected, results(model.requests[-1].messages), strict=True):
        assert part in shown
    assert (tmp_path / "a.py").read_text() == text


async def test_replace_all_and_edits_side_by_side(tmp_path):
    (tmp_path / "a.py").write_bytes(b"x a\r\nb x\nc d\n")
    calls = [edit(old=each, new=each.upper()) for each in "abcd"]
    shown = await use(tmp_path, calls, edit(old="x", new="1\n2", replace_all=True), edit=True)
    assert shown[-1] == "Edited a.py in 2 places, at lines 1, 2."
    assert (tmp_path / "a.py").read_bytes() == b"1\r\n2 A\r\nB 1\n2\nC D\n"


@pytest.mark.slow
def test_no_kill_makes_an_edit_happen_twice(tmp_path):
    seen = set()

    async def scenario(sim):
        (tmp_path / "a.py").write_text("x")
        script = by_step(edit(old="x", new="x!"), echo)

        async def run():
            tools = [Workspace(tmp_path, edit=True)]
            async with running(script, store=sim.store, tools=tools) as (ann, _):
                return await ann.options(message_id="1").ask(Agent.run, "go")

        with sim.kill_anywhere():
            await run()
        seen.add(((await run()).output.split()[0], (tmp_path / "a.py").read_text()))

    assert explore(scenario, runs=100).points_missed == 0
    # "A restart cut this edit off", before or after the file was changed.
    assert seen == {("Edited", "x!"), ("A", "x"), ("A", "x!")}


async def test_a_search_by_regular_expression(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a.py").write_bytes("def café():\r\n\r\nDEF b():\r\n".encode())
    (tmp_path / "notes.md").write_text("def c():\n")
    calls = [
        grep(pattern=r"^def .+:$"),
        grep(pattern="CAFÉ|^def b", ignore_case=True, glob="*.py"),
        grep(pattern="^$", glob="src/**/*.py"),
        grep(pattern="f("),
        grep(pattern=r"\pL{100}"),
        grep(pattern=""),
    ]
    shown = await use(tmp_path, calls, regex=True)
    assert shown[:3] == [
        "notes.md:1: def c():\nsrc/a.py:1: def café():",
        "src/a.py:1: def café():\nsrc/a.py:3: DEF b():",
        "src/a.py:2: ",
    ]
    assert shown[3].startswith("The pattern is not valid: missing )")
    assert "too complex" in shown[4]
    assert shown[5].startswith("Give a pattern")


async def test_long_lines_are_searched_in_full_and_without_backtracking(tmp_path):
    (tmp_path / "a.txt").write_text("é" * 15_999 + "needle" + "a" * 500_000 + "!", "utf-8")
    calls = [grep(pattern=each) for each in ("(a+)+$", "^a", "ne+dle", "a!$")]
    nested, anchored, needle, end = await use(tmp_path, calls, regex=True)
    assert nested == anchored == "Nothing was found."
    assert needle.startswith(f"a.txt:1: [from column 15800] {'é' * 200}needle")
    assert end.endswith("aa!")


async def test_a_search_that_runs_out_of_time_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("actorkit.agents.tooling.patterns._MAX_SECONDS", -1)
    (tmp_path / "a.txt").write_text("a")
    assert "stopped early" in (await use(tmp_path, grep(pattern="a"), regex=True))[0]


async def test_hidden_files_are_reached_but_generated_folders_are_skipped(tmp_path):
    for name in (".github/ci.yml", ".git/config", ".venv/a", ".ruff_cache/a", "build/a", "b.pyc"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("word")
    calls = [
        call("list_files"),
        grep(text="word"),
        grep(text="word", path=".git"),
        call("read_files", path="build/a"),
        call("write_files", path="docs/.nojekyll", text=""),
        call("write_files", path=".GIT/hooks/pre-commit", text=""),
        edit(path=".git/config", old="word", new=""),
    ]
    shown = await use(tmp_path, *calls, hidden=True, edit=True, skip=["build", "*.pyc"])
    assert shown[:5] == [
        ".github/ci.yml (4 bytes)",
        ".github/ci.yml:1: word",
        ".git/config:1: word",
        "1: word",
        "Wrote 0 bytes to docs/.nojekyll.",
    ]
    assert all("belongs to version control" in each for each in shown[5:])


async def decide(script, tools, is_granted):
    asked = []
    async with running(script, tools=tools) as (ann, _):
        async with ann.stream(Agent.run_stream, "go") as updates:
            async for update in updates:
                if isinstance(update, Approval):
                    asked.append(update.arguments)
                    await ann.signal(Agent.approval, is_granted, id=update.id)
    return asked, update.output


@pytest.mark.parametrize("is_granted", [True, False])
async def test_a_command_waits_for_approval_by_default(tmp_path, is_granted):
    calls = [call("run_command", command=each) for each in (["touch", "a"], "touch b", [])]
    tools = [Workspace(tmp_path, commands=True)]
    asked, output = await decide(by_step(calls, echo), tools, is_granted)
    assert asked == ['{"command":["touch","a"]}']
    assert output.count("separate items") == 2
    assert (tmp_path / "a").exists() == is_granted


async def test_a_rule_chooses_the_commands_that_need_approval(tmp_path):
    calls = [call("run_command", command=each) for each in (["echo", "a"], ["ls", "a"], ["pwd"])]
    tools = [Workspace(tmp_path, commands=True, approval=lambda it: it[1] and it[0] != "echo")]
    _, output = await decide(by_step(calls, echo), tools, False)
    assert output.split(" | ") == [
        "Exit status 0.\n[stdout]\na",
        "Not run: approval was denied.",
        "Not run, because its rule for approval failed: list index out of range",
    ]


async def test_run_command_itself_needs_approval_in_an_agent():
    script = by_step(call("run_command", command=["true"]), echo)
    assert (await decide(script, [run_command], False))[1] == "Not run: approval was denied."


async def test_the_model_sees_the_status_and_the_end_of_the_output(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "a-made-up-key")
    model = ScriptedModel(
        [
            sh("seq 100000; echo 1 failed >&2; exit 1"),
            sh('echo "$OPENAI_API_KEY,$CI,$PIP_TOKEN"'),
            sh("echo stuck; sleep 100"),
            call("run_command", command=["no-such-program"]),
            "done",
        ]
    )
    env = {"CI": "1", "PIP_TOKEN": "a-made-up-token"}
    workspace = Workspace(
        tmp_path / "new", commands=True, approval=False, command_timeout=0.5, env=env
    )
    await Agent(model, tools=[workspace]).run("go")
    long, *others = results(messages := model.requests[-1].messages)
    assert long.startswith("Exit status 1.\n[stdout]\n1\n2\n")
    assert long.endswith("\n100000\n[stderr]\n1 failed")
    assert len(long) <= 20_000
    assert others == [
        "Exit status 0.\n[stdout]\n,1,***",
        "The command was ended, because it ran for more than 0.5 s.\n[stdout]\nstuck",
        "'no-such-program' could not be started: No such file or directory.",
    ]
    assert [it.status for it in messages if it.role == "tool"] == ["ok", "ok", "ok", "error"]


async def test_a_family_member_runs_commands_in_its_own_folder(tmp_path):
    model = ScriptedModel(by_step(sh("touch a"), call("list_files"), echo))
    tools = [Workspace(tmp_path, commands=True, approval=False)]
    async with open_system(store=MemoryStore()) as system:
        users = await system.family(partial(Agent, model, tools=tools), name="users")
        assert (await users["ann"].ask(Agent.run, "go")).output == "Exit status 0. | a (0 bytes)"


async def test_a_stop_ends_a_command_and_the_resumed_turn_does_not_repeat_it(tmp_path):
    store = MemoryStore()
    workspace = partial(Workspace, tmp_path, commands=True, approval=False)
    with Lifeline(tmp_path) as lifeline:
        second = sh(f"echo 2 >> log; {lifeline.hold}; sleep 100")
        script = by_step(sh("echo 1 >> log"), second, echo)
        async with running(script, store=store, tools=[workspace()]) as (ann, _):
            await ann.options(message_id="1").tell(Agent.run, "go")
            await lifeline.wait_until_held()
        await lifeline.wait_until_released()
    async with running(script, store=store, tools=[workspace(env={"CI": "1"})]) as (ann, _):
        result = await ann.options(message_id="1").ask(Agent.run, "go")
    assert result.output.startswith("Exit status 0. | A restart cut this command off")
    assert (tmp_path / "log").read_text() == "1\n2\n"


@pytest.mark.slow
async def test_a_replay_runs_no_command_and_makes_no_edit(tmp_path):
    script = by_step(sh("echo x >> a.py"), edit(old="x", new="xy"), grep(pattern="x."), echo)
    tools = [Workspace(tmp_path / "work", edit=True, regex=True, commands=True, approval=False)]
    async with running(script, store=tmp_path / "store.db", tools=tools) as (ann, _):
        result = await ann.ask(Agent.run, "go")
    async with open_trace(tmp_path / "store.db") as trace:
        [run] = await trace.runs()
        recording = await trace.recording(run.id)
    replayed = await replay(recording, {"ann": partial(Agent, ScriptedModel([]), tools=tools)})
    assert (replayed.difference, replayed.result().output) == (None, result.output)
    assert (tmp_path / "work/a.py").read_text() == "xy\n"


def test_a_stub_of_run_command_answers_the_models_commands(tmp_path):
    async def scenario(sim):
        sim.stub(run_command, lambda command, **options: CommandResult(2))
        assert await use(tmp_path, sh("make"), commands=True, approval=False) == ["Exit status 2."]

    assert not explore(scenario, runs=3).unrepeatable

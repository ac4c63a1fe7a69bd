import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from services import http_server
from stored import sql

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *args, typed="", check=True):
    command = [sys.executable, EXAMPLES / name, *map(str, args)]
    done = subprocess.run(command, input=typed, capture_output=True, text=True, timeout=100)
    assert (done.returncode == 0) == check, done.stderr
    return done


@pytest.fixture
def project(tmp_path):
    files = {
        "plain.py": b"import os.path, sys\ndef a():\n  async def b(): pass\n  return lambda: 1\n",
        "windows.py": b"\xef\xbb\xbffrom os import sep\r\nclass C:\r\n    def m(self): pass\r\n",
        "latin.py": b"# coding: latin-1\ndef caf\xe9(): '\\d'\n",
        "empty.py": b"",
        "notes.txt": b"def not_python(): pass",
        "folder.py/deep/python2.py": b"print 'hello'\n",
        "nul.py": b"def a(): pass\0",
        "\x1b[2J.py": b"def",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    return tmp_path


@pytest.mark.slow
def test_code_audit_finds_the_same_under_chaos(project):
    calm = json.loads(run("code_audit.py", project, "--json").stdout)
    assert (calm["files"], calm["functions"]) == (7, 4)
    assert calm["unparsed"] == ["\x1b[2J.py", "folder.py/deep/python2.py", "nul.py"]
    assert calm["most_imported"] == {"os": 2, "sys": 1}
    assert calm["largest_functions"][0] == {"path": "plain.py", "line": 2, "name": "a", "lines": 3}
    assert json.loads(run("code_audit.py", project, "--json", "--chaos", 0.4).stdout) == calm


@pytest.mark.slow
def test_code_audit_prints_a_report_and_the_tree(project):
    done = run("code_audit.py", project)
    assert "7 files, 4 functions" in done.stdout
    assert "auditor  (actor" in done.stdout
    assert "\x1b" not in done.stdout
    assert "100%" in done.stderr


@pytest.mark.slow
def test_code_audit_on_an_empty_or_missing_folder(tmp_path):
    assert json.loads(run("code_audit.py", tmp_path, "--json").stdout)["files"] == 0
    assert "is not a folder" in run("code_audit.py", tmp_path / "missing", check=False).stderr


@pytest.mark.slow
def test_code_audit_survives_a_kill_with_the_same_findings(project):
    for number in range(300):
        (project / f"more_{number}.py").write_text(
            f"def f{number}():\n" + " x = 1\n" * (number + 1)
        )
    store, done = project / "audit.db", []
    command = [sys.executable, EXAMPLES / "code_audit.py", project, "--json", "--store", store]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as program:
        while len(done) < 20 and program.poll() is None:
            time.sleep(0.01)
            with suppress(sqlite3.OperationalError):
                done = (
                    store.exists() and sql(store, "SELECT key FROM records WHERE kind = 'result'")
                ) or []
        os.killpg(program.pid, signal.SIGKILL)
    assert 20 <= len(done) < 307
    assert run(*command[1:]).stdout == run("code_audit.py", project, "--json").stdout
    results = sql(store, "SELECT key FROM records WHERE kind = 'result'")
    assert (len(results), set(done) - set(results)) == (307, set())


@pytest.mark.slow
def test_an_approval_waits_between_processes(tmp_path):
    def command(*words):
        return run("approval.py", *words, "--store", tmp_path / "a.db").stdout.splitlines()

    waiting = "order-17: waiting for approval"
    asked = "To the manager: may I refund 25.00 for order-17?"
    assert command("request", "order-17", "25.00") == [asked, waiting]
    assert command("request", "order-17", "25.00") == [waiting]
    assert command("approve", "order-17") == [
        "To the bank: pay 25.00 for order-17.",
        "order-17: paid",
    ]
    assert command("approve", "order-17") == ["order-17: paid"]
    assert "is not an amount" in run("approval.py", "request", "x", "25,00", check=False).stderr


def test_deadlock():
    printed = run("deadlock.py").stdout
    assert "holds search (1 of 1), asks scout.look" in printed
    assert "three sources on tides" in printed


@pytest.mark.slow
def test_the_assistant_switches_tasks_and_listens_meanwhile():
    typed = "research tides\nnews a storm\n\nResearch bees\nstatus\n"
    printed = run("assistant_threads.py", "--pace", 0.5, typed=typed).stdout
    for expected in ("Switching to bees.", "Latest news: a storm", "finished bees"):
        assert expected in printed
    assert "finished tides" not in printed


@pytest.mark.slow
def test_a_watched_folder_reports_each_change_once_across_restarts(tmp_path):
    def watch():
        options = ("--out", tmp_path / "out", "--every", 0.1, "--for", 0.7)
        lines = run("unattended.py", tmp_path, *options).stdout.splitlines()
        return [line.split() for line in lines if not line.startswith("skipped")]

    (tmp_path / "a.txt").write_text("one")
    (tmp_path / "b.txt").write_text("one")
    assert watch() == [["new", "a.txt"], ["new", "b.txt"]]
    (tmp_path / "a.txt").write_text("two")
    (tmp_path / "b.txt").unlink()
    assert watch() == [["removed", "b.txt"], ["changed", "a.txt"]]
    assert len(list((tmp_path / "out").glob("*.json"))) == 2


@pytest.mark.slow
def test_a_watched_server_that_asks_for_peace_gets_it_also_after_a_restart(tmp_path):
    with http_server((200, {}, "one"), (429, {"Retry-After": 3600}, "")) as (url, requests):
        for _ in range(2):
            done = run("unattended.py", url, "--out", tmp_path, "--every", 0.1, "--for", 0.8)
    assert len(requests) == 2
    assert "look is held back until" in done.stderr
    assert "429" in (tmp_path / "failures.jsonl").read_text()


@pytest.mark.slow
def test_the_second_process_makes_at_most_half_the_failed_calls():
    plain, first, second = (
        int(line.split(": ")[1].split()[0]) for line in run("learning.py").stdout.splitlines()
    )
    assert second <= first / 2 < plain / 2

"""The examples with agents, as processes, against a model on loopback."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from model_server import Refuses, Says, model_server
from ports import free_port, wait_until_served

EXAMPLES = Path(__file__).parents[2] / "examples"
CLEAN = {
    key: it
    for key, it in os.environ.items()
    if not key.startswith(("OPENAI", "ANTHROPIC", "ACTORKIT"))
}


def research(*args, **env):
    command = [sys.executable, EXAMPLES / "research_team.py", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, env=CLEAN | env)


def researcher(body):
    is_reader, last = "grep_documents" in str(body["tools"]), str(body["messages"][-1])
    if is_reader and "tea.md:2: Tea costs 3." in last:
        return Says("3 euros (tea.md:2)\x1b[2J")
    if is_reader:
        return Says(calls=[("grep_documents", '{"text": "costs"}')])
    if "3 euros" in last:
        return Says(calls=[("forward_answer", '{"worker": "reader"}')])
    return Says(calls=[("reader", '{"task": "price?"}')])


def test_the_research_team_answers_from_a_folder_and_does_not_pay_twice(tmp_path):
    (tmp_path / "tea.md").write_bytes(b"\xef\xbb\xbfMenu\r\nTea costs 3.\r\n")
    with model_server(researcher) as server:
        env = {"ANTHROPIC_API_KEY": "a-key", "ANTHROPIC_BASE_URL": server.url}
        for model in ("anthropic:m", server.url):
            done = research(tmp_path, "Tea?", "--model", model, "--store", tmp_path / ".db", **env)
            assert (done.returncode, done.stdout) == (0, "3 euros (tea.md:2)\ufffd[2J\n"), (
                done.stderr
            )
    assert len(server.seen) == 4


@pytest.mark.parametrize(
    ("args", "text"),
    [
        ((".", "Why?"), "ollama pull"),
        ((".", "Why?", "--model", "openai:m"), "KEY is not set"),
        (("nowhere", "Why?"), "not a folder"),
    ],
)
def test_the_research_team_says_what_it_lacks(args, text):
    done = research(*args)
    assert (done.returncode, text in done.stderr, "Traceback" in done.stderr) == (1, True, False)


def supporter(body):
    last = body["messages"][-1]["content"]
    if last == "refund":
        return Says("One moment.", [("refund", '{"order": "1001", "reason": "broken"}')])
    if last == "fail":
        return Refuses(401)
    return Says("Once upon a", then="hang") if last == "story" else Says(f"Done: {last}")


@contextmanager
def service(model, folder):
    port = free_port()
    command = [
        sys.executable,
        EXAMPLES / "support_service.py",
        "--model",
        model,
        "--port",
        str(port),
    ]
    with (folder / "output").open("a") as output:
        with subprocess.Popen(
            command, cwd=folder, stdout=output, stderr=output, env=CLEAN
        ) as process:
            try:
                wait_until_served(process, port)
                with httpx.Client(
                    base_url=f"http://127.0.0.1:{port}/customers", timeout=30
                ) as http:
                    yield http
            finally:
                process.kill()


@contextmanager
def reply(http, text, customer="a"):
    with http.stream("POST", f"/{customer}/messages", json={"text": text, "id": text}) as response:
        yield map(json.loads, response.iter_lines())


def test_the_support_service_streams_stops_and_refunds_once_across_a_kill(tmp_path):
    with model_server(supporter) as server:
        with service(server.url, tmp_path) as http:
            with reply(http, "story") as lines:
                assert [next(lines)["text"] for _ in range(3)] == ["Once ", "upon ", "a"]
                assert http.post("/a/stop").json() == {"stopped": True}
                assert list(lines) == [{"stop_reason": "interrupted"}]
            with reply(http, "refund") as lines:
                approval = next(line["approval"] for line in lines if "approval" in line)
            with reply(http, "fail", "b") as lines:
                assert list(lines) == [{"stop_reason": "failed"}]
        with service(server.url, tmp_path) as http:
            assert http.get("/a").json()["approvals"] == [approval]
            assert (
                http.post(f"/b/approvals/{approval['id']}", json={"granted": True}).status_code
                == 404
            )
            http.post(f"/a/approvals/{approval['id']}", json={"granted": True}).raise_for_status()
            with reply(http, "refund") as lines:
                assert list(lines)[-1]["answer"] == "Done: 25.00 is on its way."
            texts = [each["text"] for each in http.get("/a").json()["messages"]]
    assert texts == ["story", "Once upon a", "refund", "One moment.", "Done: 25.00 is on its way."]
    assert (tmp_path / "output").read_text().count("To the bank") == 1
    assert len(server.seen) == 4

"""The examples with agents, as processes, against a model on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from websockets.sync.client import connect

from model_server import Says, model_server
from support_process import SupportProcess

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


@pytest.mark.slow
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


@pytest.mark.slow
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
    return Says(f"Done: {last}")


def wait_for_transcript(service, condition):
    url = f"ws://127.0.0.1:{service.port}/customers/a/updates"
    with connect(url, proxy=None) as socket:
        while True:
            transcript = json.loads(socket.recv(timeout=30)).get("transcript")
            if transcript and condition(transcript):
                return transcript


@pytest.mark.slow
def test_the_support_service_refunds_once_across_a_kill(tmp_path):
    with (
        model_server(supporter) as server,
        SupportProcess(server.url, tmp_path) as service,
        httpx.Client(base_url=f"{service.url}/customers", timeout=30) as http,
    ):
        message, granted = {"text": "refund", "id": "1"}, {"granted": True}
        assert http.post("/a/messages", json=message).status_code == 202
        [approval] = wait_for_transcript(service, lambda it: it["approvals"])["approvals"]
        service.restart()
        assert http.post("/a/messages", json=message).status_code == 202
        assert http.post("/a/stop", headers={"Origin": "http://localhost"}).status_code == 403
        assert http.get("/a").json()["approvals"] == [approval]
        decisions = [http.post(f"/{it}/approvals/{approval['id']}", json=granted) for it in "baa"]
        assert [each.status_code for each in decisions] == [404, 200, 404]
        transcript = wait_for_transcript(service, lambda it: not it["running"])
        assert http.post("/a/stop").json() == {"stopped": False}
    texts = [each["text"] for each in transcript["messages"]]
    assert texts == ["refund", "One moment.", "Done: 25.00 is on its way."]
    assert (service.payments, len(server.seen)) == (1, 2)


def test_the_support_service_and_its_manual_give_the_whole_install_line():
    line = 'pip install ".[openai]" fastapi uvicorn websockets'
    assert line in (EXAMPLES / "support_service.py").read_text()
    assert line in (EXAMPLES.parent / "docs" / "guides" / "chat.md").read_text()

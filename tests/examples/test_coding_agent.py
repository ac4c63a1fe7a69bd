"""The coding agent, as a process, against a model on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from model_server import Says, model_server

EXAMPLE = Path(__file__).parents[2] / "examples" / "coding_agent.py"
CHECK = {"command": [sys.executable, "-B", "-c", "from calc import add; assert add(1, 2) == 3"]}
STEPS = [
    ("run_command", CHECK),
    ("grep_files", {"pattern": r"return \w - \w"}),
    ("edit_files", {"path": "calc.py", "old": "a - b", "new": "a + b"}),
    ("run_command", CHECK),
    ("run_command", {"command": ["touch", "unwanted"]}),
]


def coder(body):
    results = [each["content"] for each in body["messages"] if each["role"] == "tool"]
    if len(results) == len(STEPS):
        return Says("\n".join(each.splitlines()[0] for each in results))
    name, arguments = STEPS[len(results)]
    return Says(calls=[(name, json.dumps(arguments))])


@pytest.mark.slow
def test_it_fixes_a_bug_and_runs_only_the_approved_commands(tmp_path):
    (tmp_path / "calc.py").write_text("def add(a, b):\n    return a - b\n")
    env = {name: it for name, it in os.environ.items() if not name.startswith("OPENAI")}
    with model_server(coder) as server:
        done = subprocess.run(
            [sys.executable, EXAMPLE, tmp_path, "Fix add.", "--model", server.url],
            input="y\ny\nn\n",
            capture_output=True,
            text=True,
            timeout=100,
            env=env | {"OPENAI_API_KEY": "a-key"},
        )
    assert done.stdout.splitlines() == [
        "Exit status 1.",
        "calc.py:2:     return a - b",
        "Edited calc.py in 1 place, at line 2.",
        "Exit status 0.",
        '{"error":"Not run: approval was denied."}',
    ], done.stderr
    assert [each.name for each in tmp_path.iterdir()] == ["calc.py"]

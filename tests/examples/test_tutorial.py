"""The tutorial's commands. tests/docs runs its programs only once each, and without arguments."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text("utf-8")


def save_program(folder, containing):
    [code] = [it for it in re.findall(r"(?s)```python\n(.*?)```", PAGE) if containing in it]
    (folder / "program.py").write_text(code, "utf-8")


def python(folder, *args):
    command = [sys.executable, "-u", *args]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGKILL")
def test_the_killed_program_continues_as_the_page_shows(tmp_path):
    save_program(tmp_path, containing="--kill")
    killed, resumed, repeated = re.findall(r"(?s)\$ python program.py[^\n]*\n(.*?)```", PAGE)

    first = python(tmp_path, "program.py", "--kill")
    assert first.returncode == -signal.SIGKILL
    assert first.stdout + "Killed\n" == killed
    assert python(tmp_path, "program.py").stdout == resumed
    assert python(tmp_path, "program.py").stdout == repeated


def test_the_finished_program_passes_its_test(tmp_path):
    save_program(tmp_path, containing="def test_")
    done = python(tmp_path, "-m", "pytest", "program.py")
    assert done.returncode == 0, done.stdout

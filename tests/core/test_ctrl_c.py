import os
import signal
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parents[1] / "support" / "interruptible.py"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("doing", ["idle", "busy", "thread", "process", "stopping"])
def test_ctrl_c_ends_the_program_in_order(backend, doing):
    with subprocess.Popen(
        [sys.executable, PROGRAM, backend, doing],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell that runs the tests in the background would hand down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as program:
        try:
            stopped = list(takewhile(lambda line: line != "ready\n", program.stdout))
            os.killpg(program.pid, signal.SIGINT)  # As a terminal does it.
            printed, errors = program.communicate(timeout=30)
        finally:
            program.kill()
    assert program.returncode == -signal.SIGINT, errors
    assert "ExceptionGroup" not in errors
    order = "".join([*stopped, printed]).split()
    if doing == "stopping":
        assert order == ["c", "a"]
        assert "b did not stop within 1 s" in errors
    else:
        assert order == ["c", "b", "a"], errors

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_right_calls_are_typed_and_wrong_ones_are_errors():
    """Under --strict an ignore that silences nothing is an error too."""
    sample = Path(__file__).with_name("typing_sample.py")
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", sample],
        cwd=sample.parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout

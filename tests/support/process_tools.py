"""Tools that a worker process must be able to import."""

import os
import subprocess
import sys
import time
from pathlib import Path

from actorkit import Semaphore, idempotency_key, tool

keys = Semaphore.of(["secret-key-1"], name="keys")


@tool(run_in="process")
def whoami(*args, **kwargs):
    return os.getpid(), args, kwargs


@tool(run_in="process")
def hang(pid_file):
    Path(pid_file).write_text(str(os.getpid()))
    time.sleep(60)


@tool(run_in="process")
def die():
    os._exit(1)


@tool(run_in="process", guards=[keys])
def use_key(fail):
    if fail:
        raise PermissionError(f"bad key {keys.current}")
    return keys.current.upper()


@tool(run_in="process")
def run_a_program():
    return subprocess.call([sys.executable, "-c", "import sys; print(sys.stdin.read(), 'noise')"])


@tool(run_in="process")
def leave():
    sys.exit(2)


class HttpError(Exception):
    def __init__(self, code, text):
        super().__init__(f"{code}: {text}")
        self.code = code


@tool(run_in="process")
def refuse():
    raise HttpError(503, "busy")


@tool(run_in="process")
def key_in_a_process():
    return idempotency_key()

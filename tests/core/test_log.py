"""Text from outside cannot forge a line of the log, or control the terminal that shows it."""

import logging

import anyio
import pytest

from actorkit import Actor, Deadlock, Semaphore, handler, open_system
from supervisors import open_supervisor

pytestmark = pytest.mark.anyio

FORGERY = "bad\nERROR forged\r\x1b[2J\x9b\u2028end"


class Failing(Actor):
    @handler(raises=LookupError)
    async def fail(self, error: Exception) -> None:
        raise error


def everywhere(text):
    """An error with the text in its message, a note, its cause and a member."""
    error = ExceptionGroup(text, [ValueError(text)])
    error.add_note(text)
    error.__cause__ = OSError(text)
    return error


async def tell_to_fail(error):
    async with open_system() as system:
        await (await system.spawn(Failing, name="a")).tell(Failing.fail, error)


async def supervise_a_failure(error):
    async def fail():
        raise error

    async with open_supervisor() as root:
        await root.start(fail, restart="temporary")
        await root.join()


@pytest.mark.parametrize("run", [tell_to_fail, supervise_a_failure])
@pytest.mark.parametrize("make", [ValueError, LookupError, everywhere])
@pytest.mark.parametrize("text", [FORGERY, "bad\nERROR forged"])
async def test_an_errors_text_forges_no_line(caplog, run, make, text):
    await run(make(text))
    lines = caplog.text.split("\n")
    assert all(map(str.isprintable, lines))
    assert not any(line.lstrip().startswith("ERROR forged") for line in lines)
    assert "| ERROR forged" in caplog.text
    assert "Traceback (most recent call last):" in caplog.text


async def test_a_message_is_one_line(caplog):
    await tell_to_fail(LookupError(FORGERY))
    assert caplog.messages == [f"dead letter for a.fail: LookupError: {ascii(FORGERY)[1:-1]}"]


@pytest.mark.parametrize("run", [tell_to_fail, supervise_a_failure])
async def test_a_handler_gets_the_error_itself_only_if_that_is_safe_to_print(caplog, run):
    await run(plain := ValueError("plain"))
    assert caplog.records[-1].exc_info[1] is plain
    assert caplog.records[-1].msg == "%s crashed"
    caplog.clear()
    await run(ValueError("redis://:" + "hunter2@host"))
    assert caplog.records[-1].exc_info is None
    assert "ValueError: redis://***@host" in caplog.text


async def test_the_table_of_a_deadlock_keeps_its_lines(caplog):
    async with open_system(), (lock := Semaphore(1, name="lock")):
        with pytest.raises(Deadlock) as caught:
            async with lock:
                await anyio.lowlevel.checkpoint()
    title, *rows = str(caught.value).split("\n")
    assert rows
    assert caplog.messages[0].split("\n") == [f"Deadlock: {title}", *(f"  | {it}" for it in rows)]


def test_an_argument_that_cannot_be_printed_does_not_raise(caplog):
    class Broken:
        def __str__(self):
            raise KeyError

    logging.getLogger("actorkit").warning("%s failed", Broken())
    assert caplog.messages == ["%s failed (its arguments raised KeyError)"]

"""How errors are classified, how requested waits are read, and how `Retry` uses both."""

import socket
import time
import urllib.request
from datetime import UTC, datetime
from email.utils import formatdate
from urllib.error import URLError

import anyio
import httpx
import pytest

from actorkit import (
    ActorCrashed,
    Backoff,
    Breaker,
    BreakerOpen,
    Diagnosis,
    MemoryStore,
    RateLimit,
    Retry,
    Semaphore,
    classify,
    gather,
    open_system,
    tool,
)
from cast import Counter, outcome
from services import HTTPError, Script, http_server
from stored import run_for
from virtual_time import takes

pytestmark = pytest.mark.anyio


def caused_by(cause, error):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("kind", "errors"),
    {
        "timeout": [
            TimeoutError(),
            httpx.ConnectTimeout(""),
            HTTPError(504),
            URLError(TimeoutError()),
        ],
        "rate_limit": [
            HTTPError(429),
            HTTPError(403, x_ratelimit_remaining=0),
            HTTPError(403, "You have exceeded a secondary rate limit"),
            RuntimeError("Too many requests"),
        ],
        "permission": [
            PermissionError(),
            HTTPError(401),
            HTTPError(429, "You have reached your monthly spend limit"),
            HTTPError(403),
            RuntimeError("You are banned"),
        ],
        "invalid_input": [ValueError(), FileNotFoundError(), HTTPError(400), HTTPError(404)],
        "service": [
            ConnectionResetError(),
            HTTPError(529),
            httpx.ReadError(""),
            URLError(socket.gaierror()),
            BreakerOpen(""),
            caused_by(HTTPError(500), RuntimeError()),
            caused_by(OSError(), ActorCrashed("")),
            ExceptionGroup("", [OSError(), KeyError()]),
        ],
        "logic": [KeyError(), TypeError(), AssertionError(), ZeroDivisionError()],
    }.items(),
)
def test_the_six_kinds(kind, errors):
    assert [classify(error) for error in errors] == [Diagnosis(kind)] * len(errors)


NOW = 1_800_000_000
DATE = formatdate(NOW, usegmt=True)


def iso(seconds):
    return f"{datetime.fromtimestamp(NOW + seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"retry_after": "2"}, 2),
        ({"retry_after": " 1.5 "}, 1.5),
        ({"retry_after": formatdate(NOW + 90, usegmt=True)}, 90),
        ({"retry_after": "9", "retry_after_ms": "250"}, 0.25),
        ({"retry_after": "9", "retry_after_ms": "junk"}, 9),
        ({"retry_after": "1e30"}, 90 * 86400),
        *[({"retry_after": junk}, None) for junk in ("-5", "soon", "", "nan", "inf")],
        ({"retry_after": formatdate(NOW - 90, usegmt=True)}, None),
        # OpenAI: the time until the bucket is full is not the time to wait.
        ({"x_ratelimit_reset_requests": "6m0s"}, None),
        (
            {
                "x_ratelimit_limit_requests": 60,
                "x_ratelimit_remaining_requests": 0,
                "x_ratelimit_reset_requests": "6m0s",
                "x_ratelimit_limit_tokens": 1,
                "x_ratelimit_remaining_tokens": 1,
                "x_ratelimit_reset_tokens": "1h2m3.5s",
            },
            6,
        ),
        ({"x_ratelimit_limit_requests": 2, "x_ratelimit_reset_requests": "20ms"}, 0.01),
        (
            {
                "anthropic_ratelimit_requests_remaining": 3,
                "anthropic_ratelimit_requests_reset": iso(500),
                "anthropic_ratelimit_input_tokens_remaining": 0,
                "anthropic_ratelimit_input_tokens_reset": iso(40),
            },
            40,
        ),
        ({"x_ratelimit_remaining": 0, "x_ratelimit_reset": NOW + 1800}, 1800),
        ({"x_ratelimit_remaining": 0, "x_ratelimit_reset": (NOW + 10) * 1000}, 10),
        ({"x_ratelimit_remaining": 7, "x_ratelimit_reset": NOW + 1800}, None),
    ],
)
def test_what_headers_ask_for(headers, wait):
    assert classify(HTTPError(429, date=DATE, **headers)).retry_after == wait


@pytest.mark.parametrize(
    ("text", "wait"),
    [
        ("Rate limit reached. Please try again in 1m30s.", 90),
        ("Account SUSPENDED for 2 days, 3 hours", 2 * 86400 + 3 * 3600),
        ("retry after 20ms", 0.02),
        ("suspended until {:%Y-%m-%d %H:%M:%S} UTC", 7200),
        ("Blocked until {:%Y-%m-%dt%H:%M:%S}+01:00.", 3600),
        ("banned until {:%a, %d %b %Y %H:%M:%S} GMT", 7200),
        ("Rate limited to 5 per 1 second. Try again in 1 hour and 30 minutes.", 5400),
        ("Please wait 1,200 seconds", 1200),
        ("Account suspended. Suspension ends in 1 month.", 31 * 86400),
        ("suspended on 2020-01-01 until {:%Y-%m-%d at %I:%M:%S %p} UTC", 7200),
        ("retry interval must be under 30 days", None),
        ("Your plan is limited to the last 30 days of data", None),
        ("connection reset after 3600 s", None),
        ("Your quota will reset in 5 minutes", 300),
        ("Password reset required every 90 days", None),
        ("Command 'kubectl wait' timed out after 600 seconds", None),
        ("suspended until 2001-01-01", None),
        ("suspended until 2999-13-45", None),
        ("the tool fetch passed its timeout of 10 s", None),
        ("cannot wait for 3 messages", None),
    ],
)
def test_what_words_ask_for(text, wait):
    error = RuntimeError(text.format(datetime.fromtimestamp(time.time() + 7200, UTC)))
    assert classify(error).retry_after == (wait and pytest.approx(wait, abs=min(wait / 10, 30)))


async def test_a_users_classifier_comes_first_and_serves_retry_and_breaker(caplog):
    def broken(error):
        return "not a diagnosis"

    def ours(error):
        return Diagnosis("rate_limit", retry_after=7) if isinstance(error, KeyError) else None

    api, breaker = Script(KeyError(), KeyError()), Breaker()
    async with open_system(classifiers=[broken, ours]):
        await outcome(api.tool(breaker, retry=Retry(on="rate_limit", attempts=2))())
        assert classify(OSError()).kind == "service"
    assert (api.times, (await breaker.status()).state) == ([0, 7], "open")
    assert "must return a Diagnosis or None" in caplog.text
    assert classify(KeyError()).kind == "logic"


@pytest.mark.parametrize(
    ("asked", "second"),
    [(2, 2), (61, 61), ("a date", 90), (16 * 86400, None), (-5, 0.5), ("junk", 0.5)],
)
async def test_no_retry_comes_early_and_a_wait_past_the_deadline_fails_at_once(asked, second):
    asked = formatdate(NOW + 90, usegmt=True) if asked == "a date" else asked
    api = Script(HTTPError(429, date=DATE, retry_after=asked))
    with takes(second or 0):
        await outcome(api.tool(retry=Retry(on="rate_limit", backoff=Backoff(0.5, jitter=0)))())
    assert api.times == [0, second][: 1 + bool(second)]


async def test_the_deadline_counts_from_the_first_attempt():
    api = Script(*[OSError()] * 9, seconds=1)
    retry = Retry(on=("service", KeyError), attempts=9, backoff=Backoff(1, jitter=0), deadline=10)
    await outcome(api.tool(retry=retry)())
    assert api.times == [0, 2, 5, 10]


async def test_the_callers_own_deadline_and_the_turns_timeout_count_too():
    def call(*_):
        return outcome(Script(HTTPError(429, retry_after=11)).tool(retry=Retry(on=HTTPError))())

    async with open_system() as system:
        with takes(0):
            with anyio.fail_after(10):
                assert isinstance(await call(), HTTPError)
            ref = await system.spawn(Counter)
            assert isinstance(await ref.ask(Counter.do_briefly, call), HTTPError)


def test_a_misspelt_kind_is_refused():
    for make in (lambda: Retry(on="ratelimit"), lambda: Breaker(on=["ratelimit"])):
        with pytest.raises(ValueError, match="rate_limit"):
            make()


def with_urllib(url):
    try:
        with urllib.request.urlopen(url, timeout=10) as response:
            return response.read().decode()
    except urllib.error.HTTPError as error:
        error.close()
        raise


async def with_httpx(url):
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        return (await client.get(url)).raise_for_status().text


@pytest.mark.slow
@pytest.mark.real_time
@pytest.mark.parametrize("client", [with_urllib, with_httpx])
async def test_against_a_real_server(client):
    guards = [RateLimit(3, per=0.2), Breaker(cooldown=0.01, when_open="wait")]
    fetch = tool(guards=guards, retry=Retry(on=("rate_limit", "service"), backoff=None))(client)
    with http_server((429, {"Retry-After": "0.3"}, ""), (503, {}, "")) as (url, requests):
        assert await fetch(url) == "ok"
        assert await gather(*[lambda: fetch(url)] * 4) == ["ok"] * 4
    times = [time for time, _ in requests]
    assert (len(times), times[1] - times[0] >= 0.3) == (7, True)
    assert times[-1] - times[0] >= 0.5


@pytest.mark.real_time
async def test_a_suspension_in_the_body_of_a_real_reply_opens_the_breaker():
    fetch = tool(guards=[Breaker()])(with_httpx)
    with http_server((403, {}, '{"error": "Suspended for 16 days"}')) as (url, requests):
        await outcome(fetch(url))
        with pytest.raises(BreakerOpen) as refused:
            await fetch(url)
    assert refused.value.retry_at == pytest.approx(time.time() + 16 * 86400, abs=60)
    assert len(requests) == 1


async def test_a_durable_turn_that_runs_again_still_waits_as_the_server_asked():
    store, api = MemoryStore(), Script(HTTPError(429, retry_after=20))
    for seconds in (1, 30):
        await run_for(
            seconds, store, lambda _: api.tool(retry=Retry(on="rate_limit"))(), start=seconds == 1
        )
    assert api.times == [0, 20]


async def test_a_classifier_that_fails_shows_no_secret(caplog):
    keys = Semaphore.of(["sk-very-secret"], each=Breaker())
    async with open_system(classifiers=[lambda error: error.status_code]):
        await outcome(Script(OSError("bad key sk-very-secret")).tool(keys)())
    assert "it raised AttributeError" in caplog.text
    assert "very-secret" not in caplog.text

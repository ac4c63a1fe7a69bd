import json
import time
from functools import partial

import anyio
import pytest

from actorkit import (
    ActorStopped,
    Backoff,
    BreakerOpen,
    MemoryStore,
    OutcomeUnknown,
    Retention,
    Retry,
    StoreError,
    open_system,
)
from actorkit.schedule import Cron, Every, start_heartbeat, start_job
from actorkit.store.memory import MemorySession
from actorkit.testing import explore
from cast import Counter, Recorder
from posting import HOUR, Poster, Site, at_minute, hourly, statuses
from services import HTTPError
from stored import until

pytestmark = pytest.mark.anyio

RETRY = Retry(on=Exception, attempts=3, backoff=Backoff(60, 600, jitter=0), deadline=86400)


@pytest.fixture
async def store():
    await at_minute(30)
    return MemoryStore()


async def test_each_slot_is_sent_verified_and_leaves_a_receipt(store):
    site, events = Site(), Recorder()
    async with hourly(site, schedule=Cron("@hourly"), sinks=[events]) as (_, job):
        await anyio.sleep(3 * HOUR)
        receipts = await job.receipts()
        assert await job.receipts(limit=1, before=receipts[2].slot) == receipts[1:2]
    assert site.posts == [f"news@{each.slot.isoformat()}" for each in receipts]
    assert [(each.status, each.reason, each.slot.minute) for each in receipts] == [
        ("done", "verified", 0)
    ] * 3
    assert [event.outcome for event in events.of("job")] == ["done"] * 3


async def test_a_write_that_was_silently_dropped_is_not_done_and_is_made_again(store):
    async with hourly(site := Site("drop"), retry=RETRY) as (_, job):
        await anyio.sleep(HOUR / 2 + 1)
        (failed,) = await job.receipts()
        await anyio.sleep(60)
        (done,) = await job.receipts()
    assert (failed.status, failed.is_final) == ("failed", False)
    assert "verify found nothing" in failed.reason
    assert (failed.next_retry_at - failed.slot).total_seconds() == pytest.approx(60, abs=0.01)
    assert (done.status, done.attempts, done.next_retry_at, len(site.posts)) == ("done", 2, None, 1)


@pytest.mark.parametrize("retry", [RETRY, None])
async def test_a_write_that_arrived_although_it_failed_is_not_made_again(store, retry):
    async with hourly(site := Site("late"), retry=retry) as (_, job):
        await anyio.sleep(HOUR)
        assert (await statuses(job), len(site.requests)) == (["done"], 1)


async def test_while_verify_fails_nothing_is_sent_again(store):
    async def verify(firing):
        raise ConnectionError

    async with hourly(site := Site(), verify=verify, retry=RETRY) as (_, job):
        await anyio.sleep(HOUR)
        (receipt,) = await job.receipts()
    assert (receipt.status, receipt.reason, receipt.is_final) == (
        "failed",
        "verify: ConnectionError",
        True,
    )
    assert len(site.requests) == 1


async def test_preflight_checks_come_first(store):
    answers = [False, BreakerOpen("open", retry_after=600), True, None]

    async def logged_in(firing):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    async with hourly(site := Site(), preflight=[logged_in], retry=Retry(on=KeyError)) as (_, job):
        await anyio.sleep(3 * HOUR)
        skipped, retried, done = await job.receipts()
    assert (skipped.status, skipped.reason) == ("skipped", "the preflight check logged_in said no")
    assert (retried.attempts, round((retried.time - retried.slot).total_seconds())) == (2, 600)
    assert (done.status, len(site.requests)) == ("done", 2)


async def test_failures_are_stored_and_retried_but_never_before_the_servers_time(store):
    site = Site(
        HTTPError(429, retry_after=900), *[HTTPError(503)] * 2, 0, HTTPError(429, retry_after=9e5)
    )
    async with hourly(site, store, retry=RETRY):
        await anyio.sleep(HOUR / 2 + 899)
    assert len(site.requests) == 1
    async with hourly(site, store, retry=RETRY) as (_, job):
        await anyio.sleep(2 * HOUR)
        first, _, third = await job.receipts()
        assert [(each.kind, each.attempts, each.is_final) for each in (first, third)] == [
            ("service", 3, True),
            ("rate_limit", 1, True),
        ]
        await job.retry(first.slot)
        (waiting, *_) = await job.receipts()
        assert (waiting.status, waiting.reason) == (first.status, first.reason)
        assert (waiting.next_retry_at - third.time).total_seconds() == pytest.approx(9e5)
        await anyio.sleep(250 * HOUR)
        assert (await job.receipts(limit=1000))[0].status == "done"
        with pytest.raises(LookupError, match="no failed or skipped slot"):
            await job.retry(first.slot)


@pytest.mark.real_time
async def test_failures_export_as_json_lines(tmp_path):
    site = Site(0, ConnectionError('line\n"two"'), 0)
    options = {"schedule": Every(0.02), "retry": None, "overlap": "queue", "missed": "all"}
    async with hourly(site, tmp_path / "a.db", durable=True, **options) as (_, job):

        async def three_are_over():
            return sum(each.is_final for each in await job.receipts()) >= 3

        await until(three_are_over)
        assert await job.export_failures(tmp_path / "failures.jsonl") == 1
    (failure,) = map(json.loads, (tmp_path / "failures.jsonl").read_text().splitlines())
    assert failure["reason"] == 'poster.post: ConnectionError: line\n"two"'
    assert (failure["job"], failure["kind"], failure["next_retry_at"]) == ("news", "service", None)


@pytest.mark.parametrize(
    ("missed", "expected"),
    [("latest", ["skipped"] * 4 + ["done"]), ("all", ["done"] * 5), ("skip", ["skipped"] * 5)],
)
async def test_missed_slots_follow_the_policy_and_never_fire_twice(store, missed, expected, caplog):
    site = Site()
    for down in (5 * HOUR, 0, 0):
        async with hourly(site, store, missed=missed) as (_, job):
            await anyio.sleep(60)
            found = await statuses(job)
        await anyio.sleep(down)
    assert (found, len(site.requests)) == (expected, expected.count("done"))
    assert caplog.text.count("news missed 5 slots") == 1


async def test_after_a_long_absence_the_oldest_slots_share_one_receipt(store):
    for down in (5000, 0):
        async with hourly(Site(), store, schedule=Every(1)) as (_, job):
            await anyio.sleep(0.4)
            receipts = await job.receipts(limit=5000)
        await anyio.sleep(down)
    assert len(receipts) == 1001
    assert "missed, as were the 3,999 slots since" in receipts[0].reason


@pytest.mark.real_time
async def test_a_job_that_is_late_because_the_loop_stalled_runs():
    async with hourly(site := Site(), schedule=Every(0.3), missed="skip") as (system, job):
        time.sleep(0.35 - system.now() % 0.3)  # noqa: ASYNC251

        async def one_is_over():
            return any(each.is_final for each in await job.receipts())

        await until(one_is_over)
        assert site.posts


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize(
    ("overlap", "expected", "posts"),
    [
        ("skip", ["done", "skipped", "done"], 2),
        ("queue", ["done", "done", "done"], 3),
        ("replace", ["skipped", "done", "done"], 2),
    ],
)
async def test_overlapping_runs_follow_the_policy(store, durable, overlap, expected, posts):
    async with hourly(site := Site(1.2 * HOUR), store, durable=durable, overlap=overlap) as (
        _,
        job,
    ):
        await anyio.sleep(3 * HOUR)
        assert (await statuses(job), len(site.posts)) == (expected, posts)


async def test_schedules_that_coincide_make_one_slot(store):
    schedules = [Cron("0 * * * *"), Every(HOUR / 2), Cron("0,45 * * * *")]
    await anyio.sleep(1)
    async with hourly(site := Site(), schedule=schedules) as (system, job):
        await anyio.sleep(HOUR)
        assert [each.slot.minute for each in await job.receipts()] == [45, 0, 30]
        with pytest.raises(ValueError, match="news already exists"):
            ref = system.lookup(Poster, "poster")
            await start_job(system, Every(1), ref, Poster.post, name="news", verify=None)
    assert len(site.requests) == 3


async def test_a_run_that_was_cut_off_with_no_verify_is_not_guessed_at(store):
    site = Site(HOUR / 4)
    for _ in range(2):
        async with hourly(site, store, verify=None) as (_, job):
            await anyio.sleep(HOUR * 0.6)
            receipts = await job.receipts()
    assert (receipts[0].status, len(site.requests)) == ("failed", 1)
    assert "its outcome is unknown" in receipts[0].reason


@pytest.mark.slow
@pytest.mark.parametrize(("durable", "verifies"), [(True, False), (True, True), (False, True)])
def test_a_slot_has_its_effect_once_wherever_the_program_is_killed(durable, verifies):
    async def scenario(sim):
        site = Site()
        options = {"durable": durable, "schedule": Every(100)} | (
            {} if verifies else {"verify": None}
        )
        async with hourly(site, sim.store, **options):
            await anyio.sleep(90)
        with sim.kill_anywhere():
            async with hourly(site, sim.store, **options):
                await anyio.sleep(15)
        async with hourly(site, sim.store, **options) as (system, job):
            await anyio.sleep(195 - system.now() % 200)
            (receipt,) = await job.receipts()
        assert (receipt.status, len(set(site.posts))) == ("done", 1)
        # A durable turn's tool that was cut off is repeated, under its idempotency key.
        assert receipt.attempts == 1 if durable else len(site.posts) == 1

    assert explore(scenario, runs=120, jumps=0).points_missed == 0


async def test_a_durable_actor_that_was_stopped_in_mid_run_is_not_sent_a_second_message(store):
    async with hourly(site := Site(100), store, durable=True, verify=None, retry=RETRY) as (
        system,
        job,
    ):
        await anyio.sleep(HOUR / 2 + 1)
        await system.lookup(Poster, "poster").stop()
        await anyio.sleep(10)
        await system.spawn(partial(Poster, site), name="poster", durable=True)
        await anyio.sleep(600)
        assert (await statuses(job), len(site.posts)) == (["done"], 1)


async def test_an_outage_of_the_store_only_delays_it(store, monkeypatch):
    async def full(self, changes):
        raise StoreError("the disk is full")

    async with hourly(site := Site(), store) as (_, job):
        with monkeypatch.context() as patch:
            patch.setattr(MemorySession, "commit", full)
            await anyio.sleep(HOUR)
        assert site.requests == []
        await anyio.sleep(15)
        assert await statuses(job) == ["done"]


@pytest.mark.slow
async def test_receipts_are_bounded_and_can_be_erased(store):
    async with hourly(Site(), schedule=Every(1)) as (_, job):
        await anyio.sleep(1500)
        assert 1000 <= len(await job.receipts(limit=5000)) <= 1061
    async with open_system(store=store, retention=Retention(receipts=2.2 * HOUR)) as system:
        ref = await system.spawn(partial(Poster, Site()))
        job = await start_job(system, Every(HOUR), ref, Poster.post, name="news", verify=None)
        await anyio.sleep(9 * HOUR)
        assert await statuses(job) == ["done"] * 3
        await job.stop()
        await system.erase("news")
        assert await job.receipts() == []


async def test_stagger_is_the_same_in_every_program_and_jitter_differs_by_slot(store):
    async def delays(**options):
        async with hourly(Site(), **options) as (_, job):
            await anyio.sleep(3 * HOUR)
            return [
                round((each.time - each.slot).total_seconds(), 2) for each in await job.receipts()
            ]

    assert len({*await delays(stagger=600), *await delays(stagger=600)}) == 1
    jittered = await delays(jitter=600)
    assert (len(set(jittered)), max(jittered) < 600) == (3, True)


async def test_misuse_names_the_mistake():
    async with open_system() as system:
        poster = await system.spawn(partial(Poster, Site()))
        counter = await system.spawn(Counter)
        good = {"schedule": Every(1), "ref": poster, "method": Poster.post, "verify": None}
        for change, text in (
            ({"schedule": "@daily"}, r"a schedule is Cron\(...\)"),
            ({"method": "post"}, "name a @handler"),
            ({"ref": counter}, "which does not have Poster.post"),
            ({"ref": counter, "method": Counter.add_slowly}, "must take one argument, the Firing"),
            ({"verify": lambda: True}, "must take one argument, the Firing"),
            ({"preflight": print}, "takes a list"),
            ({"missed": "never"}, "missed"),
        ):
            with pytest.raises((TypeError, ValueError), match=text):
                await start_job(system, name="news", **good | change)


async def test_a_servers_time_holds_for_every_slot_and_they_do_not_all_run_after_it(store):
    site = Site(HTTPError(429, retry_after=5.2 * HOUR))
    for hours in (2, 3.6, 0.2):
        async with hourly(site, store, retry=RETRY) as (_, job):
            before = len(site.requests)
            await anyio.sleep(hours * HOUR)
            found = await statuses(job)
    assert (before, found) == (1, ["done", *["skipped"] * 4, "done"])


async def test_a_failure_stays_one_when_its_retry_is_refused_by_a_preflight_check(store):
    async def on_time(firing):
        return firing.attempt == 1

    async with hourly(Site(OSError("down")), preflight=[on_time], retry=RETRY) as (_, job):
        await anyio.sleep(HOUR)
        (receipt,) = await job.receipts()
    assert (receipt.status, receipt.is_final) == ("failed", True)
    assert receipt.reason.endswith("down; then the preflight check on_time said no")


async def test_an_unknown_outcome_is_never_sent_again_without_verify(store):
    site = Site(OutcomeUnknown("cut off"))
    async with hourly(site, store, durable=True, verify=None) as (system, job):
        await start_heartbeat(system, [], name="pulse", every=60, jobs=[job])
        await anyio.sleep(HOUR)
        (receipt,) = await job.receipts()
        await job.stop()
        with pytest.raises(ActorStopped):
            await job.retry(receipt.slot)
    assert (receipt.status, len(site.requests)) == ("failed", 1)


async def test_an_interrupted_run_is_verified_and_made_again(store):
    async with hourly(site := Site(600), retry=Retry(on=OSError)) as (system, job):
        await anyio.sleep(HOUR / 2 + 1)
        await system.lookup(Poster, "poster").interrupt()
        await anyio.sleep(60)
        assert (await statuses(job), len(site.posts)) == (["done"], 1)


async def test_a_run_that_was_replaced_can_be_retried(store):
    async with hourly(Site(1.2 * HOUR), overlap="replace", verify=None) as (_, job):
        await anyio.sleep(2 * HOUR)
        await job.retry((await job.receipts())[0].slot)
        await anyio.sleep(1)
        assert await statuses(job) == ["done", "done"]

from datetime import UTC, datetime

import anyio
import pytest

from actorkit import Interrupted, MemoryStore, handler, open_system
from actorkit.schedule import Check, Finding, QuietHours, start_heartbeat
from actorkit.testing import explore
from cast import Counter, Recorder, background
from posting import HOUR, Site, at_minute, hourly, statuses
from services import http_server
from stored import until

pytestmark = pytest.mark.anyio


class Checks:
    def __init__(self):
        self.ran, self.findings = [], {}

    def make(self, name, critical=False):
        async def check():
            self.ran.append(name)
            if isinstance(found := self.findings.get(name), Exception):
                raise found
            return await anyio.sleep_forever() if found == "hangs" else found

        return Check(check, critical=critical, name=name)


class Agent(Counter):
    @handler
    async def alert(self, finding: Finding):
        await anyio.sleep(25)
        self.scratchpad.seen.append(f"{finding.check}: {finding.text}")


async def test_critical_checks_run_on_every_beat_and_the_others_in_rotation_across_restarts():
    store, checks = MemoryStore(), Checks()
    for names in ("abc", "abc", "dabc"):
        async with open_system(store=store) as system:
            every = [checks.make("!", critical=True), *map(checks.make, names)]
            await start_heartbeat(system, every, name="pulse", every=60)
            await anyio.sleep(110 if names == "abc" and not checks.ran else 120)
    assert ("".join(checks.ran).replace("!", ""), checks.ran.count("!")) == ("abcadb", 6)


async def test_an_urgent_finding_interrupts_once_and_the_rest_are_logged(caplog):
    checks, events = Checks(), Recorder()
    async with open_system(sinks=[events]) as system:
        agent = await system.spawn(Agent)
        every = [checks.make("disk", critical=True), checks.make("news")]
        await start_heartbeat(system, every, name="pulse", every=10, alert=(agent, Agent.alert))
        async with background(agent.ask(Counter.note, "long", 200)) as asked:
            await agent.tell(Counter.note, "queued")
            checks.findings = {"news": Finding("three unread")}
            await anyio.sleep(15)
            assert asked == [None]
            checks.findings["disk"] = Finding("full", urgent=True)
            await anyio.sleep(60)
        del checks.findings["disk"]
        await anyio.sleep(10)
        checks.findings["disk"] = OSError("gone")
        await anyio.sleep(60)
        seen = await agent.ask(Counter.seen)
    assert isinstance(asked[0], Interrupted)
    assert seen == ["disk: full", "queued", "disk: the check failed: OSError: gone"]
    assert caplog.text.count("three unread") == 1
    assert [event.outcome for event in events.of("finding")] == [
        "routine",
        "urgent",
        "cleared",
        "urgent",
    ]


async def test_in_quiet_hours_only_critical_checks_interrupt_and_the_rest_wait_across_a_restart():
    store, checks = MemoryStore(), Checks()
    checks.findings = {name: Finding("now", urgent=True) for name in ("disk", "mail")}
    await at_minute(0)
    async with open_system() as system:
        hour = datetime.fromtimestamp(system.now() + 1, UTC).hour
    quiet, seen = QuietHours(f"{(hour - 1) % 24}:00", f"{(hour + 1) % 24}:00"), []
    for _ in range(2):
        async with open_system(store=store) as system:
            agent = await system.spawn(Agent)
            every = [checks.make("disk", critical=True), checks.make("mail")]
            alert = (agent, Agent.alert)
            await start_heartbeat(system, every, name="pulse", every=60, alert=alert, quiet=quiet)
            await anyio.sleep(0.6 * HOUR)
            seen.append(await agent.ask(Counter.seen))
    assert seen == [["disk: now"], ["mail: now"]]


async def test_an_alert_that_cannot_be_delivered_is_kept():
    checks = Checks()
    checks.findings = {"disk": Finding("full", urgent=True)}
    async with open_system() as system:
        alert = (system.lookup(Agent, "agent"), Agent.alert)
        await start_heartbeat(system, [checks.make("disk")], name="pulse", every=60, alert=alert)
        await anyio.sleep(100)
        agent = await system.spawn(Agent, name="agent")
        await anyio.sleep(200)
        assert await agent.ask(Counter.seen) == ["disk: full"]


async def test_liveness_is_unknown_when_it_is_stale_and_never_healthy():
    store, checks = MemoryStore(), Checks()

    async def start(system):
        every = [checks.make("api", critical=True)]
        return await start_heartbeat(system, every, name="pulse", every=10, timeout=100)

    async with open_system(store=store) as system:
        pulse, found = await start(system), []
        for finding, seconds in ((None, 5), ("hangs", 20), ("hangs", 90), (None, 110)):
            checks.findings["api"] = finding
            await anyio.sleep(seconds)
            found.append(pulse.liveness().state)
    assert found == ["healthy", "unknown", "unhealthy", "healthy"]
    assert pulse.liveness().state == "unknown"
    await anyio.sleep(60)
    checks.findings["api"] = "hangs"
    async with open_system(store=store) as system:
        liveness = (await start(system)).liveness()
    assert (liveness.state, liveness.last_beat) == ("unknown", pulse.liveness().last_beat)


async def test_each_beat_moves_one_failure_forward():
    await at_minute(30)
    site = Site(*[OSError("down")] * 2, 0, OSError("still down"))
    async with hourly(site, MemoryStore(), retry=None) as (system, job):
        await anyio.sleep(2 * HOUR)
        agent = await system.spawn(Agent)
        await start_heartbeat(
            system, [], name="pulse", every=60, jobs=[job], alert=(agent, Agent.alert)
        )
        await anyio.sleep(30)
        assert await statuses(job) == ["done", "failed"]
        await anyio.sleep(600)
        (alert,) = await agent.ask(Counter.seen)
    assert "news: gave up on" in alert
    assert ("still down" in alert, len(site.requests)) == (True, 4)


@pytest.mark.real_time
async def test_it_pings_only_while_healthy_and_never_logs_the_url(caplog):
    checks = Checks()
    with http_server((500, {}, "")) as (url, requests):
        async with open_system() as system:
            every = [checks.make("api", critical=True)]
            await start_heartbeat(system, every, name="pulse", every=0.02, ping=f"{url}/secret")

            async def beats(count):
                return len(checks.ran) >= count

            await until(lambda: beats(3))
            checks.findings["api"], healthy = Finding("down"), len(checks.ran)
            await until(lambda: beats(healthy + 3))
            with pytest.raises(ValueError, match="must be an http or https URL"):
                await start_heartbeat(system, [], name="other", every=1, ping="file:///secret")
    assert [path for _, path in requests] == ["/secret"] * healthy
    assert "the uptime URL did not answer: 500" in caplog.text
    assert "secret" not in caplog.text


async def test_an_alert_whose_handler_fails_is_repeated_at_the_next_beat():
    pages, checks = [], Checks()
    checks.findings = {"disk": Finding("full", urgent=True)}

    class Pager(Counter):
        @handler(raises=OSError)
        async def page(self, finding: Finding):
            pages.append(finding.text)
            if len(pages) == 1:
                raise OSError

    async with open_system() as system:
        alert = (await system.spawn(Pager), Pager.page)
        await start_heartbeat(system, [checks.make("disk")], name="pulse", every=60, alert=alert)
        await anyio.sleep(600)
    assert pages == ["full", "full"]


@pytest.mark.slow
@pytest.mark.parametrize("durable", [True, False])
def test_wherever_the_program_is_killed_the_alert_is_handled_once(durable):
    async def scenario(sim):
        checks, seen = Checks(), []
        checks.findings = {"disk": Finding("full", urgent=True)}

        async def program(seconds):
            async with open_system(store=sim.store) as system:
                agent = await system.spawn(Agent, name="agent", durable=durable)
                options = {"name": "pulse", "every": 60, "alert": (agent, Agent.alert)}
                await start_heartbeat(system, [checks.make("disk")], **options)
                await anyio.sleep(seconds)
                seen[:] = await agent.ask(Counter.seen)

        with sim.kill_anywhere(), anyio.move_on_after(1):  # The handler takes longer.
            await program(100)
        await program(100)
        assert seen == ["disk: full"]

    assert explore(scenario, runs=120, jumps=0).points_missed == 0


async def test_a_held_alert_comes_at_the_end_of_quiet_hours_also_between_beats():
    checks = Checks()
    checks.findings = {"mail": Finding("now", urgent=True)}
    async with open_system() as system:
        hour = datetime.fromtimestamp(system.now(), UTC).hour
        agent, quiet = await system.spawn(Agent), QuietHours(f"{hour}:00", f"{(hour + 2) % 24}:00")
        options = {"every": 86400, "alert": (agent, Agent.alert), "quiet": quiet}
        await start_heartbeat(system, [checks.make("mail")], name="pulse", **options)
        await anyio.sleep(2 * HOUR + 100)
        assert await agent.ask(Counter.seen) == ["mail: now"]


async def test_a_new_critical_check_is_not_healthy_by_an_old_beat():
    store, checks, found = MemoryStore(), Checks(), []
    checks.findings = {"new": Finding("bad")}
    for name in ("old", "new"):
        async with open_system(store=store) as system:
            pulse = await start_heartbeat(
                system, [checks.make(name, True)], name="pulse", every=HOUR
            )
            await anyio.sleep(1)
            found.append(pulse.liveness().state)
    assert found == ["healthy", "unhealthy"]

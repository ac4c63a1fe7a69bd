"""Two simulations: a month against a hostile API, and a crowd of agents on one schedule."""

import random
from collections import Counter, deque
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial

import anyio

from actorkit import Actor, Backoff, Breaker, RateLimit, Retry, handler, open_system, shared, tool
from actorkit.core.current import system_time
from actorkit.schedule import Cron, Every, Firing, start_job
from actorkit.testing import explore
from actorkit.testing.killing import Program, current_program
from services import HTTPError

HOUR, DAY = 3600, 86_400
DAYS, LIMIT, BAD_SHARE = 30, 4, 0.38


class Api:
    """Down or silently dropping writes for 38% of the month, in spells of half an hour.

    It allows four requests a minute, suspends for six hours after three refusals in a row, and
    twice suspends for no reason. A suspension counts from when a reply has told of it.
    """

    def __init__(self, seed):
        self.dice, self.began = random.Random(seed), system_time()
        spells = DAYS * 48
        bad = self.dice.sample(range(spells), round(BAD_SHARE * spells))
        self.trouble = {spell: self.dice.choice(["down", "drops"]) for spell in bad}
        self.whims = deque(sorted(self.began + self.dice.uniform(0, DAYS * DAY) for _ in range(2)))
        self.posts, self.counts, self.recent = Counter(), Counter(), deque(maxlen=LIMIT)
        self.suspended_until = self.announced_until = self.strikes = 0

    async def request(self, verb, id=None):
        try:
            return self._answer(verb, id, system_time())
        finally:
            await anyio.sleep(self.dice.uniform(0.5, 5))
            self.announced_until = self.suspended_until

    def _answer(self, verb, id, now):
        self.counts["requests"] += 1
        is_over = len(self.recent) == LIMIT and now - self.recent[0] < 60
        self.recent.append(now)
        self.counts["over the limit"] += is_over
        self.counts["in a suspension"] += now < self.announced_until
        self.strikes = self.strikes + 1 if is_over else 0
        is_whim = self.whims and self.whims[0] <= now and self.whims.popleft()
        if (self.strikes == 3 or is_whim) and now >= self.suspended_until:
            self.suspended_until = round(now + 6 * HOUR)
        if now < self.suspended_until:
            until = datetime.fromtimestamp(self.suspended_until, UTC)
            raise HTTPError(403, f"suspended until {until.isoformat()}")
        if is_over:
            raise HTTPError(429, retry_after=60)
        trouble = self.trouble.get(int(now - self.began) // 1800)
        if trouble == "down":
            raise HTTPError(503)
        if verb == "post" and trouble != "drops":
            self.posts[id] += 1
        return id in self.posts


@contextmanager
def killed_at(time):
    """As `kill_anywhere`, but at a chosen time, and as often as wanted in one run."""
    program = Program()
    token = current_program.set(program)

    async def kill():
        await anyio.sleep(time - system_time())
        program.kill()

    try:
        with suppress(Exception), program.scope:
            yield kill
    finally:
        current_program.reset(token)
    assert program.killed


async def with_kills(program, began, seed):
    """Sixty kills, half of them in the middle of a post, each with up to two hours of downtime."""
    dice = random.Random(seed)
    times = [began + dice.uniform(0, DAYS * DAY) for _ in range(60)]
    times[::2] = [time // HOUR * HOUR + dice.uniform(0, 10) for time in times[::2]]
    kills = 0
    for time in sorted(times):
        if time > system_time():
            async with anyio.create_task_group() as tasks:
                with killed_at(time) as kill:
                    tasks.start_soon(kill)
                    await program(float("inf"))
            kills += 1
            await anyio.sleep(dice.choice([1, 1, 30, 2 * HOUR]))
    await program(began + (DAYS + 2) * DAY)
    return kills


async def with_actorkit(sim, finals, api, until):
    guards = [Breaker(name="api", cooldown=120), RateLimit(LIMIT, per=60, name="api")]
    request = tool(guards=guards, on_unknown="fail")(api.request)

    async def is_there(firing):
        return await request("look", firing.slot.timestamp())

    class Poster(Actor):
        @handler(raises=Exception)
        async def post(self, firing: Firing) -> None:
            await request("log in")
            await request("post", firing.slot.timestamp())

    async with open_system(store=sim.store) as system:
        job = await start_job(
            system,
            Cron("@hourly"),
            await system.spawn(Poster, name="poster", durable=True),
            Poster.post,
            name="news",
            verify=is_there,
            retry=Retry(on=Exception, attempts=12, backoff=Backoff(120, HOUR), deadline=DAY),
            missed="all",
            overlap="queue",
            timeout=300,
        )
        for time in (system.now(), until):  # A final receipt that changed would show as two.
            await anyio.sleep(max(time - system.now(), 0))
            receipts = await job.receipts(limit=10_000 if time == until else 100)
            finals.update(
                (one.slot.timestamp(), one.status, one.time) for one in receipts if one.is_final
            )


async def with_a_plain_loop(finals, api, until):
    """Twelve attempts, with pauses that double up to five minutes. A 200 is taken at its word."""
    while (slot := (system_time() // HOUR + 1) * HOUR) < until:
        await anyio.sleep(slot - system_time())
        for attempt in range(12):
            try:
                await api.request("log in")
                await api.request("post", slot)
            except HTTPError:
                await anyio.sleep(min(2**attempt, 300))
            else:
                finals.add((slot, "done", system_time()))
                break
        else:
            finals.add((slot, "failed", system_time()))


def month(contestant, seed=0):
    figures = {}

    async def scenario(sim):
        await anyio.sleep(1)
        api, finals = Api(seed), set()
        first = (api.began // HOUR + 1) * HOUR
        slots = [first + HOUR * number for number in range(DAYS * 24)]
        program = partial(with_actorkit, sim) if contestant == "actorkit" else with_a_plain_loop
        kills = await with_kills(partial(program, finals, api), api.began, seed)
        counts = Counter(slot for slot, _, _ in finals)
        done = {slot for slot, status, _ in finals if status == "done"}
        figures.update(
            {
                "kills": kills,
                "slots": len(slots),
                "with exactly one final receipt": sum(counts[slot] == 1 for slot in slots),
                "really posted": sum(slot in api.posts for slot in slots),
                "false done": sum(slot in done and slot not in api.posts for slot in slots),
                "posted twice": sum(api.posts[slot] > 1 for slot in slots),
                **api.counts,
            }
        )

    explore(scenario, runs=1, jumps=0, steps=10**7)
    return figures


async def crowd(agents, stagger, periods=2):
    """Each agent reads one feed every five minutes."""
    fetches, wake_ups = [], Counter()

    @shared(lifetime=240)
    async def feed() -> str:
        fetches.append(system_time())
        await anyio.sleep(2)
        return "news"

    class Reader(Actor):
        @handler
        async def read(self, firing: Firing) -> None:
            wake_ups[int(self.system.now())] += 1
            assert await feed() == "news"

    async with open_system() as system:
        await anyio.sleep((200 - system.now()) % 300)
        for number in range(agents):
            ref, options = await system.spawn(Reader), {"verify": None, "stagger": stagger}
            await start_job(system, Every(300), ref, Reader.read, name=f"read-{number}", **options)
        await anyio.sleep(300 * periods)
    assert wake_ups.total() == agents * periods
    return {"fetches a period": len(fetches) / periods, "peak a second": max(wake_ups.values())}

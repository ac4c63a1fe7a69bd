"""The dashboard in Chromium while its program runs, hangs or is killed, and on a cluster."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import anyio
import pytest
from anyio.from_thread import start_blocking_portal
from playwright.sync_api import expect

import support_desk
from actorkit import Actor, Semaphore, handler, open_system, tool
from actorkit.agents import Agent, ScriptedModel, ToolCall
from actorkit.cluster import owner_of
from actorkit.schedule import Every, Firing, start_job
from browser import PHONE, column, shows, visiting
from nodes import Member, cluster_of
from traced import Order, shop

WAITING = "Waiting for approval, or another signal"


@contextmanager
def in_the_background(manager):
    """Yield a way to call async functions, and the value of an async context manager."""
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(manager) as value:
        yield portal, value


def spawn(portal, system, factory, name, durable=False):
    return portal.call(lambda: system.spawn(factory, name=name, durable=durable))


class Ticker(Actor):
    @handler
    async def tick(self, number: int) -> None: ...

    @handler
    async def hang(self) -> None:
        await anyio.sleep_forever()


def test_updates_keep_the_click_the_selection_the_scroll_position_and_the_typing(tmp_path):
    async def tick_forever():
        for number in range(10**9):
            await ticker.ask(Ticker.tick, number)
            await anyio.sleep(0.05)

    file = tmp_path / "a.db"
    with in_the_background(open_system(store=file, drain=0)) as (portal, system):
        *_, stuck, ticker = [spawn(portal, system, Ticker, f"actor-{it}") for it in range(80)]
        portal.call(stuck.tell, Ticker.hang)
        ticking = portal.start_task_soon(tick_forever)
        with visiting(file) as (page, _):
            expect(column(page, "Doing").first).to_contain_text("in hang")
            activity = column(page, "Activity").filter(has_text="in hang")
            page.locator("tr", has=activity).get_by_text("actor", exact=True).select_text()
            tree = "document.querySelector('[aria-label=Actors]')"
            page.evaluate(f"scrollTo(0, 150); {tree}.scrollTop = 900")
            expect(activity).not_to_have_text(activity.text_content())
            state = f"[scrollY, {tree}.scrollTop, getSelection().toString()]"
            assert page.evaluate(state) == [150, 900, "actor"]

            page.click("nav >> text=Runs")
            page.get_by_label("Error", exact=True).fill("half typed")
            newest = column(page, "Run").first
            expect(newest).not_to_have_text(newest.text_content())
            expect(page.get_by_label("Error", exact=True)).to_have_value("half typed")
            expect(page.get_by_label("Error", exact=True)).to_be_focused()

            newest.get_by_role("link").hover()
            shows(page, "New runs appear when you leave the table.")
            run = newest.text_content()
            page.mouse.down()
            page.wait_for_timeout(1500)
            page.mouse.up()
            shows(page, f"Run {run}: actor-79.tick")
        ticking.cancel()


def test_an_approval_its_budget_and_its_transcript_follow_the_agent(tmp_path):
    file = tmp_path / "a.db"
    with (
        in_the_background(open_system(store=file)) as (portal, system),
        visiting(file) as (page, _),
    ):
        desk = spawn(portal, system, support_desk.desk, "desk", durable=True)
        approval = portal.call(support_desk.complain, desk)
        shows(page, 'refund {"cents":49900}', "5,418 of 50,000", "6 of 30")
        column(page, "Run").get_by_role("link").click()
        shows(page, "waiting for approval", "Why it has not ended")
        page.locator(".call .conversation > summary").first.click()
        portal.call(support_desk.deny_and_thank, desk, approval)
        shows(page, "denied", "we will repair it")
        expect(page.get_by_text("Why it has not ended")).to_have_count(0)
        expect(page.locator(".call .conversation[open]")).to_have_count(1)
        page.click("nav >> text=Now")
        shows(page, "1 of 30")
        expect(page.get_by_text(WAITING)).to_have_count(0)


def test_an_approval_that_is_answered_while_no_program_runs_disappears(tmp_path):
    async def ask_for_a_refund():
        async with shop(file) as (_, order):
            await order.tell(Order.refund, 7)
            await anyio.sleep(0.2)

    file = tmp_path / "a.db"
    anyio.run(ask_for_a_refund)
    with visiting(file) as (page, _):
        shows(page, WAITING)
        words = ["signal", file, "order", "approval", "true", "--id", "7"]
        subprocess.run([sys.executable, "-m", "actorkit", *words], check=True, capture_output=True)
        expect(page.get_by_text(WAITING)).to_have_count(0)


scanner = Semaphore(1, name="scanner")


@tool(guards=[scanner])
async def scan(page: int) -> None:
    await anyio.sleep_forever()


class Clerk(Actor):
    @handler
    async def file(self, page: int) -> None:
        await scan(page)


async def hang(file):
    async with open_system(store=file) as system:
        for number, name in enumerate(["ann", "bob"]):
            await (await system.spawn(Clerk, name=name)).tell(Clerk.file, number)
            await anyio.sleep(0.1)
        print("hanging", flush=True)
        await anyio.sleep_forever()


class Porter(Actor):
    @handler
    async def pass_on(self) -> None:
        await self.system.lookup(Agent, "ann").tell(Agent.run, "Scan the first page.")


async def hang_in_an_agent(file):
    async with open_system(store=file) as system:
        model = ScriptedModel(lambda _: ToolCall("scan", {"page": 1}))
        await system.spawn(lambda: Agent(model, tools=[scan]), name="ann")
        await (await system.spawn(Porter, name="porter")).ask(Porter.pass_on)
        print("hanging", flush=True)
        await anyio.sleep_forever()


@contextmanager
def hanging_program(function, file):
    here = Path(__file__).parent
    script = f"import sys; sys.path += {[str(here), str(here.parent / 'support')]}"
    script += "; import anyio, test_browser_live as it"
    script += f"; anyio.run(it.{function.__name__}, sys.argv[1])"
    with subprocess.Popen([sys.executable, "-c", script, file], stdout=subprocess.PIPE) as program:
        try:
            assert program.stdout.readline() == b"hanging\n"
            yield program
        finally:
            program.kill()


def test_a_run_is_explained_while_it_hangs_and_after_its_program_is_killed(tmp_path):
    file = tmp_path / "a.db"
    with hanging_program(hang, file) as program, visiting(file) as (page, _):
        page.goto("#runs")
        page.locator("tr", has_text="bob.file").get_by_role("link").click()
        why = page.get_by_role("region", name="Why it has not ended")
        for text in ("scan", "scanner", "ann"):
            expect(why).to_contain_text(text)
        program.kill()
        program.wait()
        expect(page.get_by_role("region", name="Where it was killed")).to_contain_text("scan")
        shows(page, "was killed, or died", "Send the message again.")


def test_the_transcript_of_an_agent_that_was_told_shows_a_kill(tmp_path):
    file = tmp_path / "a.db"
    with hanging_program(hang_in_an_agent, file) as program, visiting(file) as (page, _):
        page.goto("#runs?text=first page")
        shows(page, "found in the run that first sent them")
        column(page, "Run").get_by_role("link").click()
        expect(page.locator(".transcript .call")).to_contain_text("running")
        program.kill()
        program.wait()
        expect(page.locator(".transcript .call")).to_contain_text("killed")
        expect(page.locator(".transcript")).not_to_contain_text("running")


def test_a_job_is_shown_on_the_node_that_fires_it(url, nats):
    class Poster(Actor):
        @handler
        async def post(self, firing: Firing) -> None: ...

    async def setup(system, name):
        poster = await system.spawn(Poster, name="poster")
        await start_job(system, Every(3600), poster, Poster.post, name="news", verify=None)

    with (
        in_the_background(cluster_of("ab", url, nats, setup)) as (portal, cluster),
        visiting(url) as (page, _),
    ):
        first, second = (cluster.systems[name]._runtime.id for name in "ab")
        job = page.locator("tr", has=page.get_by_title("news", exact=True))
        expect(job).to_contain_text(f"on the node {first}")
        portal.call(cluster.leave, "a")
        expect(job).to_contain_text(f"on the node {second}")


@pytest.mark.parametrize("viewport", [None, PHONE], ids=["desktop", "phone"])
def test_two_nodes_on_postgresql(url, nats, viewport):
    async def setup(system, name):
        await system.family(support_desk.desk, name="desks")

    with (
        in_the_background(cluster_of("ab", url, nats, setup)) as (portal, cluster),
        visiting(url, viewport=viewport) as (page, _),
    ):
        near, far = (portal.call(cluster.member_on, it) for it in "ab")
        system = cluster.systems["a"]
        portal.call(system.lookup(Member, near).ask, Member.pass_on, [far])
        desk = cluster.systems["b"].lookup(Agent, "desks/ann").options(session="ann")
        approval = portal.call(support_desk.complain, desk)
        shows(page, "is running on 2 nodes", 'refund {"cents":49900}', "5,418 of 50,000")
        places = column(page, "Activity").get_by_text("on the node").all_text_contents()
        assert len(set(places)) == 2

        page.goto(f"#runs?actor={far}&text=pass_on")
        expect(column(page, "Message")).to_have_text([f"{near}.pass_on"])
        column(page, "Run").get_by_role("link").click()
        expect(page.locator(".waterfall .title")).to_have_text(
            [f"{near}.pass_on", f"{far}.pass_on"]
        )

        page.goto("#runs?session=ann&text=scratched")
        column(page, "Run").get_by_role("link").click()
        shows(page, "waiting for approval", "The policy on damage")
        owner = portal.call(owner_of, desk)
        leaving = next(name for name, it in cluster.systems.items() if it._runtime.id == owner)
        portal.call(cluster.leave, leaving)
        [remaining] = cluster.systems.values()
        desk = remaining.lookup(Agent, "desks/ann").options(session="ann")
        portal.call(desk.ask, Agent.transcript)
        portal.call(support_desk.deny_and_thank, desk, approval)
        shows(page, "denied", "we will repair it", "resumed 1 time", "cost $0.0301", "on 1 node")
        expect(page.locator(".call .conversation")).to_have_count(2)

        page.goto("#tree")
        shows(page, "Supervision tree")
        expect(page.get_by_text(WAITING)).to_have_count(0)
        for place, text in {
            "stats": "find_order",
            "failures": "LookupError",
            "checkpoints?path=desks/ann": "Thank you.",
        }.items():
            page.goto(f"#{place}")
            shows(page, text)

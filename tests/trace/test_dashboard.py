"""The dashboard's access control and its JSON API. Its pages are tested in tests/servers."""

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from actorkit import MemoryStore, open_system
from actorkit.dashboard import dashboard
from traced import Order, Stock, shop

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]

TOKEN = "a token of some length"


def client(app, address="127.0.0.1", host="localhost"):
    """The client calls the app in this process, and opens no socket."""
    transport = httpx.ASGITransport(app, client=(address, 1))
    return httpx.AsyncClient(
        transport=transport, base_url=f"http://{host}".replace("localhost", "127.0.0.1")
    )


async def test_mounted_on_a_live_system_it_is_up_to_date_and_only_reads():
    async with shop(MemoryStore()) as (system, order):
        app = Starlette(routes=[Mount("/ops", dashboard(system))])
        async with client(app) as visitor:
            await order.ask(Order.add, "\ud800")
            [run] = (await visitor.get("/ops/api/runs")).json()["runs"]
            assert run["input"] == {"item": "\ud800"}
            page = await visitor.get("/ops/")
            assert "default-src 'self'" in page.headers["content-security-policy"]
            asked = [
                "static/main.js",
                "plotly.js",
                "api/x",
                "api/trace?id=x",
                "api/checkpoints?from=a&to=b",
            ]
            assert [(await visitor.get(f"/ops/{it}")).status_code for it in asked] == [
                200,
                200,
                404,
                404,
                400,
            ]
            assert (await visitor.post("/ops/api/runs")).status_code == 405


async def test_a_system_without_a_store_still_shows_its_tree():
    async with open_system() as system, client(dashboard(system)) as visitor:
        await system.spawn(Stock, name="stock")
        assert [it["path"] for it in (await visitor.get("/api/tree")).json()["nodes"]] == ["stock"]
        assert "needs a store" in (await visitor.get("/api/runs")).json()["error"]


@pytest.mark.parametrize(
    ("address", "headers", "status"),
    [
        ("127.0.0.1", {"Host": "LocalHost:8750"}, 200),
        ("::1", {"Host": "[::1]:8750"}, 200),
        ("127.0.0.1", {"Host": "localhost.example"}, 421),
        ("127.0.0.1", {"Host": "192.0.2.1"}, 403),
        ("127.0.0.1", {"X-Forwarded-For": "192.0.2.1"}, 403),
        ("192.0.2.1", {"Host": "localhost"}, 403),
    ],
)
async def test_without_a_token_it_serves_only_loopback(address, headers, status):
    async with client(dashboard(MemoryStore()), address) as visitor:
        assert (await visitor.get("/api/runs", headers=headers)).status_code == status


async def test_a_token_opens_it_from_anywhere_but_only_under_its_own_names():
    app = dashboard(MemoryStore(), token=TOKEN, allowed_hosts=["ops.example"])
    async with client(app, "192.0.2.1", "ops.example") as visitor:
        for wrong in ("/api/runs", "/", "/?token=", "/?token=é"):
            assert (await visitor.get(wrong)).status_code == 401
        bearer = {"Authorization": f"Bearer {TOKEN}"}
        assert (await visitor.get("/api/runs", headers=bearer)).status_code == 200
        assert (
            await visitor.get("/", headers=bearer | {"Host": "other.example"})
        ).status_code == 421
        opened = await visitor.get("/", params={"token": TOKEN}, follow_redirects=True)
        assert (opened.status_code, opened.url.query) == (200, b"")
        assert (await visitor.get("/api/runs")).status_code == 200
    for options in ({"token": "short"}, {"allowed_hosts": ["ops.example"]}):
        with pytest.raises(ValueError, match="token"):
            dashboard(MemoryStore(), **options)

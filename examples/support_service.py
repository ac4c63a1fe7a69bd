"""A support chat on FastAPI: a durable agent for each customer, and refunds that wait for approval.

    pip install fastapi uvicorn
    python examples/support_service.py --model ollama:qwen3      # then open http://127.0.0.1:8000

Kill it at any moment and start it again: conversations and waiting refunds are still there. It has
no logins, so it listens on loopback only. In a real service, take the customer from the session
and keep the route for approvals for staff.
"""

import argparse
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Annotated

import attrs
import uvicorn
from fastapi import Body, Depends, FastAPI, HTTPException, Path as InPath, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, StreamingResponse

from actorkit import (
    ActorCrashed,
    ActorStopped,
    Interrupted,
    Ref,
    StreamRestarted,
    open_system,
    tool,
)
from actorkit.agents import (
    Agent,
    Approval,
    Budget,
    Delta,
    Message,
    Model,
    ModelError,
    Offer,
    Result,
)
from providers import model_named

ORDERS = {"1001": ("a kettle", Decimal("25.00")), "1002": ("a teapot", Decimal("40.00"))}


class Support(Agent):
    instructions = "You are a shop's support agent. Look up the orders before you refund one."
    budget = Budget(steps=10)

    @tool
    async def list_orders(self) -> dict[str, tuple[str, Decimal]]:
        """List this customer's orders by number, with what each cost."""
        return ORDERS

    @tool(writes=True)
    async def refund(self, order: str, reason: str) -> str:
        """Refund an order in full. A manager must approve it first."""
        if order not in ORDERS:
            raise LookupError(f"there is no order {order}")
        amount = ORDERS[order][1]
        # The bank pays once for each reference, however often it is asked.
        print(f"To the bank: pay {amount}, reference {(self.key, order)!r}", flush=True)
        return f"{amount} is on its way."

    tools = (list_orders, Offer(refund, approval=True))


def agent_of(request: Request, customer: Annotated[str, InPath(max_length=100)]) -> Ref[Support]:
    agent: Ref[Support] = request.state.customers[customer]
    return agent


Customer = Annotated[Ref[Support], Depends(agent_of)]


async def reply_to(agent: Ref[Support], text: str) -> AsyncIterator[str]:
    """JSON Lines. If the browser goes away, the agent carries on without it."""

    def line(**fields: object) -> str:
        return json.dumps(fields) + "\n"

    try:
        async with agent.stream(Support.run_stream, text) as updates:
            while True:
                try:
                    async for update in updates:
                        if isinstance(update, Delta):
                            yield line(text=update.text, restarted=update.restarted)
                        elif isinstance(update, Message) and update.calls:
                            yield line(step=True)
                        elif isinstance(update, Approval):
                            yield line(approval=attrs.asdict(update))
                        elif isinstance(update, Result):
                            yield line(answer=update.output, stop_reason=update.stop_reason)
                    return
                except StreamRestarted:
                    yield line(text="", restarted=True)
    except Interrupted:
        yield line(stop_reason="interrupted")
    except (ModelError, ActorCrashed, ActorStopped, ValueError) as error:
        print(ascii(f"{agent.path}: {error}"), flush=True)
        yield line(stop_reason="failed")


def create_app(model: Model, store: Path) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, object]]:
        async with open_system(store=store, drain=5) as system:
            customers = await system.family(partial(Support, model), name="customers")
            yield {"system": system, "customers": customers}

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

    @app.get("/")
    async def page() -> FileResponse:
        return FileResponse(Path(__file__).with_suffix(".html"))

    @app.get("/customers/{customer}")
    async def conversation(agent: Customer) -> dict[str, object]:
        shown = await agent.ask(Support.conversation)
        messages = [each for each in shown if each.role != "tool" and each.status != "note"]
        return {
            "messages": [{"role": each.role, "text": each.text} for each in messages if each.text],
            "approvals": [attrs.asdict(each) for each in await agent.ask(Support.approvals)],
        }

    @app.post("/customers/{customer}/messages")
    async def send(
        agent: Customer,
        text: Annotated[str, Body(max_length=10_000, pattern=r"\S")],
        id: Annotated[str, Body(pattern=r"^[\w-]{1,100}$")],
    ) -> StreamingResponse:
        """Sending the same `id` again gets the same reply, and starts nothing new."""
        lines = reply_to(agent.options(message_id=id), text)
        return StreamingResponse(lines, media_type="application/x-ndjson")

    @app.post("/customers/{customer}/stop")
    async def stop(agent: Customer) -> dict[str, bool]:
        return {"stopped": await agent.interrupt()}

    @app.post("/customers/{customer}/approvals/{id}")
    async def decide(
        request: Request, agent: Customer, id: str, granted: Annotated[bool, Body(embed=True)]
    ) -> None:
        waiting = {each.id: each.agent for each in await agent.ask(Support.approvals)}
        if id not in waiting:
            raise HTTPException(404, "no such refund is waiting")
        await request.state.system.lookup(Agent, waiting[id]).signal(Agent.approval, granted, id=id)

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A support chat with durable agents.")
    parser.add_argument("--model", help="openai:NAME, anthropic:NAME, ollama:NAME, or a URL")
    parser.add_argument("--store", type=Path, default=Path("support.db"))
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    service = create_app(model_named(options.model), options.store)
    # A reply that waits for approval would otherwise hold up a shutdown for days.
    uvicorn.run(service, host="127.0.0.1", port=options.port, timeout_graceful_shutdown=2)

"""A shop's agent for any AG-UI front end: each customer has a durable agent, and confirms refunds.

    pip install ".[ag-ui]"                 # in a clone of actorkit
    python examples/ag_ui_server.py        # with a real model: --model ollama:qwen3

    curl -N http://127.0.0.1:8000/agent/ -H 'Authorization: Bearer ann-token' --json '{
      "threadId": "t1", "runId": "r1",
      "messages": [{"id": "m1", "role": "user", "content": "Refund my kettle."}]}'

Kill it at any moment and start it again: conversations and waiting refunds are still there. Its
tokens are in this file, so it listens on loopback only. docs/guides/ag-ui.md shows the client's
side.
"""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request as HTTPRequest

from actorkit import open_system, tool
from actorkit.agents import Agent, Model, Offer, Reply, Request, ScriptedModel, ToolCall
from actorkit.integrations.ag_ui import Caller, ag_ui_app
from providers import model_named

CUSTOMERS_BY_TOKEN = {"ann-token": "ann", "bob-token": "bob"}


class Support(Agent[str, str]):
    """Its deps are the customer's name."""

    instructions = "You are a shop's support agent. A kettle costs 2500 cents."

    @tool(writes=True)
    async def refund(self, item: str, cents: int) -> str:
        """Refund an item. The customer must confirm it first."""
        return f"Refunded {cents} cents to {self.deps} for the {item}."

    tools = (Offer(refund, approval=True),)


def scripted_reply(request: Request) -> Reply:
    """Stand in for a real model, so that the example needs no API key."""
    last = request.messages[-1]
    if last.role == "tool":
        return Reply("The money is on its way." if last.status == "ok" else "Nothing was refunded.")
    if "refund" in last.text.lower():
        call = ToolCall("refund", {"item": "kettle", "cents": 2500})
        return Reply("Please confirm the refund.", (call,), thinking="A kettle costs 2500 cents.")
    return Reply("Hello! Ask me for a refund.")


def authorize(request: HTTPRequest, thread_id: str) -> Caller:
    """The token decides whose agent answers. The thread id only chooses one of their chats."""
    token = request.headers.get("authorization", "").removeprefix("Bearer ")
    if (customer := CUSTOMERS_BY_TOKEN.get(token)) is None:
        raise HTTPException(401, "Send a valid token.", {"WWW-Authenticate": "Bearer"})
    return Caller(customer, deps=customer, session=thread_id)


def create_app(model: Model, store: Path) -> Starlette:
    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with open_system(store=store, drain=5) as system:
            customers = await system.family(partial(Support, model), name="customers")
            app.mount("/agent", ag_ui_app(customers, authorize=authorize))
            yield

    app = Starlette(lifespan=lifespan)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve durable agents over AG-UI.")
    parser.add_argument("--model", help="openai:NAME, anthropic:NAME, ollama:NAME, or a URL")
    parser.add_argument("--store", type=Path, default=Path("ag_ui.db"))
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    chosen = model_named(options.model) if options.model else ScriptedModel(scripted_reply)
    service = create_app(chosen, options.store)
    # Without a limit, uvicorn would wait for every open stream before it stops.
    uvicorn.run(service, host="127.0.0.1", port=options.port, timeout_graceful_shutdown=5)

"""Answer a question from a folder of text documents, with a lead and as many readers as it wants.

    python examples/research_team.py docs "How do I stop a retry from coming too early?" \\
        --model anthropic:claude-sonnet-4-6

The readers work side by side, each in a context of its own, under one budget. With --store, the
same command carries on after a kill, and pays for no finished call twice.
"""

import argparse
import sys
from functools import partial
from hashlib import sha256
from pathlib import Path

import anyio

from actorkit import Ref, StoreError, open_system
from actorkit.agents import Agent, Budget, Message, Model, ModelError, Result, Worker, Workspace
from providers import model_named


class Reader(Agent):
    """Searches the documents for the answer to one narrow question."""

    instructions = (
        "Answer from the documents alone. Grep for a few words, then read around what you find."
        " Cite each fact as file:line. If the documents do not say, say so."
    )


class Lead(Agent):
    instructions = (
        "Split the user's question into at most four narrow ones, and give them to readers in one"
        " go. Then answer from their reports alone, keeping their citations. If one report is the"
        " whole answer, forward it."
    )

    def __init__(self, model: Model, documents: Workspace) -> None:
        super().__init__(model, tools=[Worker(partial(Reader, tools=[documents]))])


def printable(text: str) -> str:
    """A model, or a document that it quotes, must not steer the terminal."""
    return "".join(each if each.isprintable() or each in "\n\t" else "\ufffd" for each in text)


async def follow(lead: Ref[Lead], question: str, budget: Budget) -> None:
    async with lead.stream(Lead.run_stream, question, budget=budget) as updates:
        async for update in updates:
            if isinstance(update, Message):
                for call in update.calls:
                    print(printable(f"{call.name} {call.arguments}"), file=sys.stderr)
            elif isinstance(update, Result):
                if not update.output.strip():
                    raise ModelError(f"there is no answer ({update.stop_reason})")
                print(printable(update.output))
                spent = f"{update.steps} steps, {update.usage.tokens:,} tokens"
                print(f"[{update.stop_reason}: {spent}]", file=sys.stderr)


async def research(options: argparse.Namespace, documents: Workspace, model: Model) -> None:
    async with open_system(store=options.store) as system:
        task = sha256(
            ascii((options.folder.resolve(), options.question, options.tokens)).encode()
        ).hexdigest()
        factory, durable = partial(Lead, model, documents), options.store is not None
        lead = await system.spawn(factory, name=f"lead-{task[:8]}", durable=durable)
        try:
            budget = Budget(tokens=options.tokens)
            await follow(lead.options(message_id=task), options.question, budget)
        except ModelError:
            if durable:  # Or the same command would be given the same failure.
                await lead.stop()
                await system.erase(lead.path)
            raise


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--model", help="openai:NAME, anthropic:NAME, ollama:NAME, or a URL")
    parser.add_argument("--tokens", type=int, default=300_000, help="for the whole team")
    parser.add_argument("--store", type=Path, help="a SQLite file, to survive a kill")
    options = parser.parse_args()
    try:
        documents = Workspace(options.folder, read_only=True, name="documents")
        anyio.run(research, options, documents, model_named(options.model))
    except (ModelError, StoreError, OSError, ValueError) as error:
        raise SystemExit(printable(str(error))) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()

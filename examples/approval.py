"""Refunds that wait for a person's approval, for days and across restarts.

    python examples/approval.py request order-17 25.00
    python examples/approval.py status order-17
    python examples/approval.py approve order-17      # or: deny

Each command is a process of its own, and nothing runs in between. The manager is asked once, and
the money is paid once, however often the turn has to run again.
"""

import argparse
import sys
from decimal import Decimal, InvalidOperation
from pathlib import Path

import anyio
import attrs

from actorkit import Actor, OutcomeUnknown, Signal, StoreError, handler, open_system, query, tool

approval = Signal("approval", bool)


@tool
async def ask_manager(order: str, amount: Decimal) -> None:
    print(f"To the manager: may I refund {amount} for {order}?")


@tool(on_unknown="fail")  # Better to look at the statement than to pay twice.
async def pay(order: str, amount: Decimal) -> None:
    print(f"To the bank: pay {amount} for {order}.")


@attrs.define
class Case:
    amount: Decimal | None = None
    status: str = "not requested"


class Refund(Actor[Case]):
    @handler
    async def request(self, amount: Decimal) -> None:
        # A turn of its own: a query sees only what has been committed.
        if self.scratchpad.amount is None:
            self.scratchpad = Case(amount, "waiting for approval")
            await self.ref.tell(Refund.settle, amount)

    @handler
    async def settle(self, amount: Decimal) -> None:
        await ask_manager(self.key, amount)
        try:
            if granted := await self.wait_for(approval, timeout=2 * 86400):
                await pay(self.key, amount)
            self.scratchpad.status = "paid" if granted else "denied"
        except TimeoutError:
            self.scratchpad.status = "expired"
        except OutcomeUnknown:
            self.scratchpad.status = "perhaps paid: look at the bank's statement"

    @query
    def status(self) -> str:
        return self.scratchpad.status


async def run(store: Path, command: str, order: str, amount: Decimal | None) -> str:
    # Leaving the block waits for all the work that can be done now, but not for the approval.
    async with open_system(store=store) as system:
        refund = (await system.family(Refund, name="refunds"))[order]
        if amount is not None:
            await refund.tell(Refund.request, amount)
        elif command != "status" and await refund.ask(Refund.status) == "waiting for approval":
            await refund.signal(approval, command == "approve")
    async with open_system(store=store) as system:
        return await (await system.family(Refund, name="refunds"))[order].ask(Refund.status)


def money(text: str) -> Decimal:
    try:
        if 0 < (amount := Decimal(text)) < 10**9:
            return amount
    except InvalidOperation:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not an amount such as 25.00")


def order_name(text: str) -> str:
    if not (text.isprintable() and 0 < len(text) <= 100):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name such as order-17")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description="Refunds that wait for approval.")
    parser.add_argument("command", choices=["request", "status", "approve", "deny"])
    parser.add_argument("order", type=order_name)
    parser.add_argument("amount", nargs="?", type=money, help="for request")
    parser.add_argument("--store", type=Path, default=Path("refunds.db"), metavar="FILE")
    options = parser.parse_args()
    if (options.command == "request") != (options.amount is not None):
        parser.error("request takes an amount, and the other commands take none")
    try:
        status = anyio.run(run, options.store, options.command, options.order, options.amount)
    except StoreError as error:
        sys.exit(str(error))
    print(f"{options.order}: {status}")


if __name__ == "__main__":
    main()

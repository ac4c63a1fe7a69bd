"""Two agents deadlock over one search token. actorkit says where, and both carry on.

python examples/deadlock.py
"""

import logging

import anyio

from actorkit import Actor, Deadlock, Ref, Semaphore, handler, open_system

search = Semaphore(1, name="search")


class Scout(Actor):
    @handler
    async def look(self, topic: str) -> str:
        async with search:
            return f"three sources on {topic}"


class Planner(Actor):
    @handler
    async def plan_badly(self, scout: Ref[Scout]) -> str:
        async with search:
            topic = "tides"
            return await scout.ask(Scout.look, topic)  # The scout needs the token held here.

    @handler
    async def plan(self, scout: Ref[Scout]) -> str:
        async with search:
            topic = "tides"
        return await scout.ask(Scout.look, topic)


async def main() -> None:
    async with open_system() as system:
        planner = await system.spawn(Planner, name="planner")
        scout = await system.spawn(Scout, name="scout")
        try:
            await planner.ask(Planner.plan_badly, scout)
        except Deadlock as error:
            print(f"Deadlock: {error}\n")
        print("With the token released first:", await planner.ask(Planner.plan, scout))


if __name__ == "__main__":
    logging.getLogger("actorkit").disabled = True  # It would print the same picture again.
    anyio.run(main)

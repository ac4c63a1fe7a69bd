"""Root causes and patterns."""

import anyio
import pytest

from actorkit import MemoryStore, tool
from actorkit.memory import Adaptive, failure_patterns, why
from cast import outcome
from chains import SHAPES, blame, bystander, culprit, swallowed_and_a_default_is_used
from stored import Clerk, approval, deploy
from traced import command, newest, report

pytestmark = pytest.mark.anyio


@pytest.mark.slow
async def test_the_first_cause_is_right_in_nine_of_ten_chains():
    found = {(shape, seed): await blame(shape, seed) for shape in SHAPES for seed in range(6)}
    right, by_the_last_error = map(sum, zip(*found.values(), strict=True))
    print(f"of {len(found)} chains: why {right}, the last error {by_the_last_error}")
    wrong = {shape.__name__ for (shape, _), (is_right, _) in found.items() if not is_right}
    assert wrong == {swallowed_and_a_default_is_used.__name__}
    assert right >= 0.9 * len(found) > by_the_last_error


async def noisy(self, kind):
    for number in range(3):
        await outcome(bystander(1, number / 100))
    await culprit(kind, 0)


async def test_symptoms_are_grouped_and_the_cause_is_classified():
    async with deploy(store := MemoryStore(), noisy) as (_, ref):
        await outcome(ref.ask(Clerk.work, 0))
    found = await why(store, (await newest(store, "run")).id)
    assert (found.kind, found.signature) == ("service", "culprit: ConnectionError: record # failed")
    assert [step.span.name for step in found.chain] == ["work", "culprit"]
    assert found.symptoms[0] == ("bystander: ValueError: cache # failed", 3, False)
    assert "Retry" in found.remedies[0]


async def test_a_run_that_went_well_has_no_cause_and_one_that_waits_says_for_what():
    async with deploy(MemoryStore(), lambda self: self.wait_for(approval)) as (system, ref):
        await ref.ask(Clerk.add, 1)
        assert await why(system, (await newest(system, "run")).id) is None
        await ref.tell(Clerk.work)
        await anyio.sleep(5)
        found = await why(system, (await newest(system, "run")).id)
        assert (found.cause.kind, found.cause.name) == ("wait", "approval")
        with pytest.raises(LookupError):
            await why(system, "nonsense")


async def test_a_signature_ignores_ids_and_numbers_but_not_a_status():
    @tool
    async def fetch(text):
        raise ValueError(text)

    texts = [
        "HTTP 503 for https://a.test/1 after 1.5 s, order 'ann', id 0c6e8f1a-77aa-4bbb",
        "HTTP 503 for https://a.test/x after 20 s, order 'bob', id deadbeef-1111-4bbb",
        "HTTP 404 for https://a.test/1 after 1.5 s, order 'ann', id 17",
    ]
    async with deploy(store := MemoryStore(), lambda self, text: fetch(text)) as (_, ref):
        for text in texts:
            await outcome(ref.ask(Clerk.work, text))
    common, rare = await failure_patterns(store)
    assert common.signature == "work: ValueError: HTTP 503 for # after # s, order #, id #"
    assert (common.count, rare.count) == (2, 1)
    assert common.causes == {common.signature.replace("work", "fetch"): 2}


def test_the_commands(tmp_path):
    async def fill():
        async with deploy(file, noisy) as (_, ref):
            await outcome(ref.ask(Clerk.work, 2))
            await ref.ask(Clerk.add, 1)
            for _ in range(3):
                await outcome(Adaptive(bystander, validate=print)(1, 0))

    file = tmp_path / "agents.db"
    anyio.run(fill)
    text = command(
        "why", file, run := report("runs", file, "--actor", "clerk", "--failed")["runs"][0]["id"]
    ).stdout
    assert "First cause (permission): culprit, in clerk" in text
    assert "3  unrelated  bystander" in text
    assert report("why", file, run)["chain"][-1]["error"] == "PermissionError: record 2 failed"
    assert (
        "has not failed"
        in command("why", file, report("runs", file, "--actor", "clerk")["runs"][0]["id"]).stdout
    )
    assert command("why", file, "1abc-99").exit_code == 1
    assert "1 x because of culprit" in command("patterns", file).stdout
    assert "validate has helped 0 of 1" in command("patterns", file).stdout

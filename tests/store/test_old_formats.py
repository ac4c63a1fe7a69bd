"""A file of each released format opens whole."""

import json
import re
import shutil

import pytest

import format_1_checks
import format_1_tools
from actorkit import open_system
from actorkit.store import kinds
from actorkit.trace import Recording, open_trace, replay
from stored import sql

NOT_IN_FORMAT_1 = {
    kinds.ATTACHMENT,
    kinds.RETIRED_MESSAGE,
    kinds.STAGE,
    kinds.USER_RECORD,
    kinds.NOTE_FILE,
    kinds.IMAGE_VECTOR,
    kinds.TRACE_INDEX,
    kinds.SHARDS,
    kinds.LARGE,  # It passes only between running nodes.
}


def test_the_fixtures_hold_every_kind_of_record(tmp_path):
    records = sql(shutil.copy(format_1_checks.FILE, tmp_path), "SELECT * FROM records")
    of_the_trace = {it for it in kinds.REGISTRY if it.owner == kinds.TRACE}
    assert {it[1] for it in records if it[0] == kinds.TRACE} == of_the_trace - NOT_IN_FORMAT_1
    dump = format_1_checks.FILE.with_suffix(".sql").read_text()
    held = {it[1] for it in records if it[0] != kinds.TRACE}
    held |= set(re.findall(r"records VALUES \('(?!/post)[^']*', '([^']*)'", dump))

    assert held == {it for it in kinds.REGISTRY if it.owner != kinds.TRACE} - NOT_IN_FORMAT_1
    for record in records:
        json.loads(record[3])


@pytest.mark.anyio
@pytest.mark.real_time
async def test_format_1(tmp_path):
    await format_1_checks.check(shutil.copy(format_1_checks.FILE, tmp_path))


@pytest.mark.anyio
@pytest.mark.real_time
async def test_only_a_system_migrates_format_1_and_it_rewrites_no_record(tmp_path):
    file = shutil.copy(format_1_checks.FILE, tmp_path)
    unfinished = "SELECT * FROM records WHERE kind IN ('step', 'message', 'reply') ORDER BY 1, 2, 3"
    before = sql(file, unfinished)
    async with open_trace(file) as old:
        assert await old.runs()
    assert sql(file, "PRAGMA user_version") == [(1,)]
    async with open_system(store=file):
        pass
    assert (sql(file, "PRAGMA user_version"), sql(file, unfinished)) == ([(3,)], before)


@pytest.mark.anyio
@pytest.mark.real_time
async def test_a_turn_of_format_1_keeps_that_releases_rules_for_tools(tmp_path):
    payer, effects = format_1_tools.Payer, format_1_tools.effects
    recording = Recording.load(format_1_checks.FILE.with_name("tools-1.json"))
    assert (await replay(recording, {"payer": payer})).result() == "done"
    effects.clear()
    file = shutil.copy(format_1_checks.FILE.with_name("tools-1.db"), tmp_path)
    async with open_system(store=file) as system:
        ref = await system.spawn(payer, name="payer", durable=True)
        assert await ref.options(message_id="second").ask(payer.work, "second") == "done"
        assert effects == [4, "model"]
        await ref.ask(payer.work, "third")
        assert [each for each in effects[2:] if each != "model"] == [1, 2, 3, 4]
        async with open_trace(system) as trace:
            recording = await trace.recording((await trace.runs(actor="payer"))[0].id)
    assert recording.spans[0].input == {"prompt": "third"}
    assert (await replay(recording, {"payer": payer})).result() == "done"

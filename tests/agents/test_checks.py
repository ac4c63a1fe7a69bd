"""Exploring, verifying, judging and evaluating."""

import json
from functools import partial

import anyio
import pytest

from actorkit import open_system
from actorkit.agents import (
    Agent,
    ScriptedModel,
    beam_search,
    best_of,
    evaluate,
    judge,
    verify,
)
from agent_kit import by_step, call
from virtual_time import takes

pytestmark = pytest.mark.anyio


def strategy(seconds, value, ended=None):
    async def run(state):
        state["path"].append(value)
        await anyio.sleep(seconds)
        if ended is not None:
            ended.append(value)
        return 1 / value and value

    return run


async def test_strategies_run_three_at_once_on_copies_and_the_best_is_kept():
    state, ways = {"path": []}, [strategy(1, value) for value in (2, 0, 9, 5)]
    with takes(2):
        best = await best_of(ways, state, float)
    assert (best.value, best.state, best.index, state) == (9, {"path": [9]}, 2, {"path": []})


@pytest.mark.parametrize("options", [{"enough": 5}, {"timeout": 2.5}])
async def test_the_rest_are_cancelled(options):
    ended = []
    ways = [strategy(seconds, value, ended) for seconds, value in ((1, 3), (2, 5), (3, 9))]
    assert (await best_of(ways, {"path": []}, float, **options)).value == 5
    await anyio.sleep(10)
    assert ended == [3, 5]


async def test_one_strategy_is_tried_three_times_with_separate_conversations():
    async def attempt(prompt):
        return (await Agent(model).run(prompt)).output

    model = ScriptedModel(["a", "ccc", "bb"])
    assert (await best_of(attempt, "go", len)).value == "ccc"
    assert [len(each.messages) for each in model.requests] == [1, 1, 1]


async def test_without_any_result_it_raises_why():
    with pytest.raises(ExceptionGroup) as caught:
        await best_of(strategy(1, 0), {"path": []}, float)
    assert [type(each) for each in caught.value.exceptions] == [ZeroDivisionError] * 3
    with pytest.raises(TimeoutError):
        await best_of(strategy(9, 1), {"path": []}, float, timeout=1)
    with pytest.raises(TypeError, match="a score is a number"):
        await best_of([strategy(1, 1)], {"path": []}, lambda value: float("nan"))


async def test_a_beam_finds_what_greed_misses():
    worth = {"a": 5, "b": 4, "aa": 5, "ab": 6, "ba": 9, "bb": 1}

    async def expand(text):
        return [text + letter for letter in "ab" if text + letter in worth]

    assert await beam_search("", expand, worth.get, depth=5, width=1) == ["", "a", "ab"]
    assert await beam_search("", expand, worth.get, depth=5) == ["", "b", "ba"]
    assert await beam_search("", expand, worth.get, depth=1) == ["", "a"]
    assert await beam_search("", expand, worth.get, depth=5, is_done="b".__eq__) == ["", "b"]


async def test_a_verdict_counts_only_with_a_real_quotation():
    async def look_up() -> str:
        return "Tea costs 3."

    def finding(verdict, evidence):
        return call("final_answer", verdict=verdict, evidence=evidence)

    checks = {
        "open": by_step(finding("supported", "open  on MONDAYS")),
        "cheap": by_step(call("look_up"), finding("contradicted", "Tea costs 3")),
        "famous": by_step(finding("supported", "It is famous.")),
        "old": by_step("I cannot say."),
        "all": by_step(call("final_answer", answer=["open", "cheap", "famous", "old"])),
    }
    model = ScriptedModel(lambda request: checks[request.messages[0].text](request))
    found = await verify(model, "all", sources={"sign": "Open on\nMondays."}, tools=[look_up])
    assert [it.verdict for it in found.claims] == ["supported", "contradicted", *["unverified"] * 2]
    assert (found.is_supported, found.usage.requests) == (False, len(model.requests))


def marks(*points):
    return call("final_answer", answer=[{"reason": "because", "points": it} for it in points])


async def test_a_judge_must_grade_each_criterion_within_the_scale():
    model = ScriptedModel([marks(4), marks(4, 9), marks(4, 2)])
    judgement = await judge(model, "Paris", {"correct": 3, "polite": 1}, question="Capital?")
    assert (judgement.score, judgement.usage.requests) == (0.875, 3)
    assert [(it.criterion, it.score) for it in judgement.grades] == [
        ("correct", 1),
        ("polite", 0.5),
    ]
    with pytest.raises(ValueError, match="a rubric is"):
        await judge(model, "Paris", "correct")


async def evaluated(tmp_path, data, **options):
    async def script(request):
        return ValueError("down") if (prompt := request.messages[-1].text) == "boom" else prompt

    (tmp_path / "cases.jsonl").write_bytes(data)
    async with open_system() as system:
        agent = partial(Agent, ScriptedModel(script))
        return await evaluate(system, agent, tmp_path / "cases.jsonl", **options)


@pytest.mark.real_time
async def test_an_evaluation_reports_scores_tokens_and_latency(tmp_path):
    cases = [
        {"prompt": "It is 42, in  PARIS.", "expected": [42, "in Paris", "4", "par"]},
        {"name": "\x1b[2J", "prompt": "首都是北京。", "expected": "北京", "rubric": "short"},
        {"prompt": "boom", "expected": "x"},
    ]
    data = "\n".join(map(json.dumps, cases)).encode()
    report = await evaluated(tmp_path, data, judge_model=ScriptedModel([marks(2)]))
    assert [each.score for each in report.cases] == [0.5, 0.75, 0]
    assert (report.score, report.usage.requests, report.judge_usage.requests) == (1.25 / 3, 2, 1)
    assert [report.p50, report.p95] == sorted(each.duration for each in report.cases)[1:]
    assert "down" in str(report)
    assert "\x1b" not in str(report)


@pytest.mark.real_time
async def test_cases_read_alike_however_they_were_saved(tmp_path):
    data = '\ufeff\r\n{"Prompt": "a\u2028b", " EXPECTED": "b", "rubric": null}\r\n  \r\n'.encode()
    assert (await evaluated(tmp_path, data)).score == 1


@pytest.mark.real_time
@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"", "no cases"),
        (b'\n{"prompt": "a", "expect": "b"}', "line 2: there is no field 'expect'"),
        (b'{"prompt": "a"}', "needs what is expected"),
        (b'{"expected": "a"}', "needs a prompt"),
        (b'[\n{"prompt": "a"}]', "line 1: each line must be one JSON object"),
        (b'{"prompt": "a", "rubric": ["b"]}', "pass judge_model"),
        ('{"prompt": "a"}'.encode("utf-16"), "not UTF-8"),
    ],
)
async def test_a_bad_file_of_cases_is_refused_by_its_line(tmp_path, data, text):
    with pytest.raises(ValueError, match=text):
        await evaluated(tmp_path, data)


@pytest.mark.parametrize(
    ("expected", "answer", "score"),
    [
        ("5", "-5", 0),
        ("5", "pages 3-5", 1),
        ("да", "тогда", 0),
        ("北京", "在北京市", 1),
        ("1000", "1,000", 1),
        ("it's", "It\u2019s", 1),
    ],
)
@pytest.mark.real_time
async def test_what_counts_as_the_expected_words(tmp_path, expected, answer, score):
    (cases := tmp_path / "cases").write_text(json.dumps({"prompt": "?", "expected": expected}))
    async with open_system() as system:
        agent = partial(Agent, ScriptedModel([answer]))
        assert (await evaluate(system, agent, cases)).score == score


@pytest.mark.parametrize(("evidence", "holds"), [("It opened in 1987.", True), ("e", False)])
async def test_a_quotation_may_span_numbered_lines_but_not_be_trivial(evidence, holds):
    finding = call("final_answer", evidence=evidence, verdict="supported")
    model = ScriptedModel([call("final_answer", answer=["a claim"]), finding])
    found = await verify(model, "a claim", sources={"a": "1: It opened\n2: in 1987."})
    assert found.is_supported == holds

"""Builds the transcript of a run from its spans."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence

import attrs

from ...codec import Json
from ..reader import TraceRecords, load_full_values
from ..spans import UNFINISHED, SpanFields
from ..values import is_lost, untagged
from .entries import CallEntry, ConversationEntry, NoticeEntry, StepEntry, Totals
from .requests import (
    RequestReader,
    Text,
    first_spans,
    shared_messages,
    shown_attachments,
    shown_message,
    why_lost,
)
from .steps import SpanTree, StepSpans, pair_calls, parsed_arguments, split_into_steps

_CALLS_IN_A_PAGE = 100
_LONGEST_TEXT = 20_000
_MAX_EARLIER_MESSAGES = 100
_MAX_DEPTH = 40
_MAX_CALL_SPANS = 500
_STEPS_SEARCHED = 100
"""How far the request with a call's result may lie behind the call."""
_SHOWN_ELSEWHERE = ("run", "approval", "call")
"""The agent's events that the transcript shows as the status of a call or of a conversation."""
_APPROVAL_TOOL = "request_approval"
_WAITING = "waiting for approval"

Entry = StepEntry | NoticeEntry | ConversationEntry


@attrs.define
class _Seen:
    """What the earlier steps of a conversation have shown, so that a step does not repeat it."""

    instructions: str | None = ""
    """The instructions of the previous step, or None if they could not be read."""
    unanswered: list[Json] = attrs.Factory(list)
    """The user's messages that have no reply yet. A retry of a failed call sends them again."""


async def transcript_report(records: TraceRecords, run: str, skip: int) -> dict[str, Json]:
    """Return the run's conversations, with a page of model calls that begins after `skip` calls.

    `next` is the `skip` of the next page. `is_cut` means that the run has too many spans to read.
    """
    spans, is_cut = await first_spans(records, run)
    tree, end = SpanTree(spans), skip + _CALLS_IN_A_PAGE
    builder = _Builder(
        records, RequestReader(records, spans), tree, tree.models[skip:end], not skip
    )
    conversations = await builder.conversations_in(tree.children[None], 0)
    return {
        "conversations": list(map(attrs.asdict, conversations)),
        "totals": attrs.asdict(_totals_of(tree.models)),
        "next": end if end < len(tree.models) else None,
        "is_cut": is_cut or builder.is_too_deep,
    }


class _Builder:
    def __init__(
        self,
        records: TraceRecords,
        requests: RequestReader,
        tree: SpanTree,
        page: list[SpanFields],
        is_first_page: bool,
    ) -> None:
        self._records, self._requests, self._tree = records, requests, tree
        # An agent that has refused its prompt has a budget, but no model call.
        turns = (it for each in tree.children.values() for it in each if "budget" in it)
        with_models = tree.with_ancestors(tree.models)
        silent = [it for it in turns if is_first_page and it["id"] not in with_models]
        self._shown = tree.with_ancestors([*page, *silent[:_CALLS_IN_A_PAGE]])
        self.is_too_deep = False

    async def conversations_in(
        self, spans: Sequence[SpanFields], depth: int
    ) -> list[ConversationEntry]:
        """Return the outermost conversations at or below these spans."""
        # This is a loop, because plain actors may pass a message on thousands of times.
        found, stack = [], [*reversed(spans)]
        while stack:
            if (span := stack.pop())["id"] not in self._shown:
                continue
            children = self._tree.children.get(span["id"], [])
            if not ("budget" in span or any(it["kind"] == "model" for it in children)):
                stack += reversed(children)
            elif depth < _MAX_DEPTH:
                found.append(await self._conversation(span, children, depth + 1))
            else:
                self.is_too_deep = True
        return found

    async def _conversation(
        self, span: SpanFields, children: list[SpanFields], depth: int
    ) -> ConversationEntry:
        before, steps = split_into_steps(children)
        entries = await self._other_entries(before, depth)
        seen = _Seen()
        for index, spans in enumerate(steps):
            if any(it["id"] in self._shown for it in (spans.model, *spans.following)):
                step = _step_of(spans.model)
                await self._add_request(step, spans.model, seen, is_first=not index)
                rest = await self._add_reply(
                    step, spans, steps[index + 1 : index + _STEPS_SEARCHED], depth
                )
                entries += [step, *await self._other_entries(rest, depth)]
                if spans.model["outcome"] == "returned":
                    seen.unanswered = []
        await load_full_values(self._records, span, ("output",) if steps else ("input", "output"))
        conversation = ConversationEntry(
            span=span["id"],
            path=span["path"],
            name=span["name"],
            outcome=span["outcome"],
            duration=span.get("duration"),
            error=span.get("error"),
            resumed=span.get("resumed", 0),
            totals=_totals_of(self._tree.models_below(span)),
            entries=entries,
            input=None if steps else untagged(span.get("input")),
        )
        _add_output(conversation, untagged(span.get("output")))
        if span["outcome"] not in (*UNFINISHED, "suspended"):
            for call in (
                it for each in entries if isinstance(each, StepEntry) for it in each.calls
            ):
                call.status = "interrupted" if call.status == _WAITING else call.status
        return conversation

    async def _other_entries(self, spans: list[SpanFields], depth: int) -> list[Entry]:
        entries: list[Entry] = []
        for span in spans:
            if span["kind"] == "agent" and span["name"] not in _SHOWN_ELSEWHERE:
                name, outcome = span["name"], span["outcome"]
                entries.append(
                    NoticeEntry(span=span["id"], name=name, outcome=outcome, text=span.get("text"))
                )
            else:
                entries += await self.conversations_in([span], depth)
        return entries

    async def _add_request(
        self, step: StepEntry, model: SpanFields, seen: _Seen, is_first: bool
    ) -> None:
        """Give the step the instructions and the user's messages that are new in its request."""
        if (part := await self._requests.own_part(model)) is None:
            if reason := why_lost(model.get("input")):
                step.lost.append(f"The request was not kept, because {reason}")
            return
        tail = [it for it in _from_last_reply(part["messages"]) if it["role"] == "user"]
        if is_first:
            whole = await self._requests.whole(model, _MAX_EARLIER_MESSAGES, _LONGEST_TEXT)
            roles = [it.role for it in whole.messages]
            start = max((at + 1 for at, it in enumerate(roles) if it != "user"), default=0)
            instructions, step.messages = whole.instructions, whole.messages[start:]
            step.earlier = attrs.evolve(
                whole, instructions=None, tools=None, messages=whole.messages[:start]
            )
        else:
            instructions = await self._requests.instructions(model)
            new = (it for it in tail if it not in seen.unanswered)
            step.messages = [shown_message(it, _LONGEST_TEXT) for it in new]
        if instructions != seen.instructions:
            if instructions is None:
                step.lost.append(
                    "The instructions are stored with a run that is gone, or too far back."
                )
            else:
                step.instructions = Text.of(instructions, _LONGEST_TEXT)
        seen.instructions = instructions
        seen.unanswered += tail

    async def _add_reply(
        self, step: StepEntry, spans: StepSpans, later: list[StepSpans], depth: int
    ) -> list[SpanFields]:
        """Add the reply and its calls. Return the step's spans that belong to no call."""
        await load_full_values(self._records, spans.model, ("output",))
        if reason := why_lost(spans.model.get("output")):
            step.lost.append(f"The reply was not kept, because {reason}")
        if reason or not isinstance(reply := untagged(spans.model.get("output")), dict):
            return spans.following
        step.text = Text.of(reply.get("text", ""), _LONGEST_TEXT)
        step.thinking = Text.of(reply.get("thinking", ""), _LONGEST_TEXT)
        asked = reply.get("calls", [])
        step.calls = [
            CallEntry(name=it["name"], arguments=Text.of(it["arguments"], _LONGEST_TEXT))
            for it in asked
        ]
        used = await self._add_spans_of_calls(step.calls, asked, spans.following, depth)
        if asked:
            results = await self._results(spans.model, asked, later)
            for call, result in zip(step.calls, results, strict=False):
                call.result = Text.of(result["text"], _LONGEST_TEXT)
                call.attachments = shown_attachments(result)
                if call.status not in ("refused", "denied"):
                    call.status = result.get("status", "ok")
        return [it for it in spans.following if it["id"] not in used]

    async def _add_spans_of_calls(
        self, calls: list[CallEntry], asked: list[Json], spans: list[SpanFields], depth: int
    ) -> set[str]:
        """Say how far each call has got, as its own spans show. Return the ids of those spans."""
        used: set[str] = set()
        events = (it for it in spans if (it["kind"], it.get("name")) == ("agent", "call"))
        not_run = {it.get("text", "").rpartition("#")[2]: it["outcome"] for it in events}
        attempts: defaultdict[str | None, list[SpanFields]] = defaultdict(list)
        for span in spans:
            attempts[span.get("attempt")].append(span)
        for own in attempts.values():
            wanted = {
                at: it for at, it in enumerate(asked) if not_run.get(str(at + 1)) != "refused"
            }
            waits = [it for it in own if it["kind"] == "wait" and "reason" in it][:_MAX_CALL_SPANS]
            reasons = (it["reason"].partition(" ") for it in waits)
            described = [(name, parsed_arguments(text)) for name, _, text in reasons]
            for number, index in pair_calls(wanted, described).items():
                await load_full_values(self._records, waits[index], ("output",))
                if not _add_approval(calls[number], waits[index]):
                    del wanted[number]
            tools = [it for it in own if it["kind"] == "tool" and it["name"] != _APPROVAL_TOOL]
            for tool in (tools := tools[:_MAX_CALL_SPANS]):
                await load_full_values(self._records, tool, ("input",))
            given = [(it["name"], it.get("input")) for it in tools]
            for number, index in pair_calls(wanted, given).items():
                used.add(tools[index]["id"])
                await self._add_tool(calls[number], tools[index], depth)
        for number, call in enumerate(calls, 1):
            call.status = not_run.get(str(number), call.status)
        return used

    async def _add_tool(self, call: CallEntry, tool: SpanFields, depth: int) -> None:
        call.workers += await self.conversations_in([tool], depth)
        if tool.get("recorded") and call.span is not None:
            return  # The span of the earlier attempt has the real duration.
        call.span, call.page, call.duration = tool["id"], tool.get("page"), tool.get("duration")
        outcome: str = tool["outcome"]
        call.status = {"returned": "ok", "raised": "error"}.get(outcome, outcome)
        await load_full_values(self._records, tool, ("output",))
        if (value := tool.get("error", tool.get("output"))) is not None:
            shown = f"Not kept, because {why_lost(value)}" if is_lost(value) else untagged(value)
            text = shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)
            call.result = Text.of(text, _LONGEST_TEXT)

    async def _results(
        self, model: SpanFields, asked: list[Json], later: list[StepSpans]
    ) -> list[Json]:
        """Return the results of a reply's calls as the model saw them, or [] if it has not."""
        own_ending = await self._ending_of(model)
        for each in later:
            _, messages = ending = await self._ending_of(each.model)
            # A request with the same messages, such as a guard's, ends with an older reply.
            if messages and ending != own_ending and _are_same_calls(messages[0], asked):
                results = {it["call_id"]: it for it in messages if "call_id" in it}
                if all(it["id"] in results for it in messages[0]["calls"]):
                    return [results[it["id"]] for it in messages[0]["calls"]]
            await load_full_values(self._records, each.model, ("output",))
            if _are_same_calls(untagged(each.model.get("output")), asked):
                break  # The model has repeated the calls, so later results belong to that reply.
        return []

    async def _ending_of(self, model: SpanFields) -> tuple[int, list[Json]]:
        """Return the number of a request's messages, and its new messages from the last reply."""
        messages = (await self._requests.own_part(model) or {}).get("messages", [])
        return shared_messages(model) + len(messages), _from_last_reply(messages)


def _are_same_calls(reply: Json, asked: list[Json]) -> bool:
    """The agent may have replaced a call's id, and middleware may have changed its arguments."""
    calls = reply.get("calls", ()) if isinstance(reply, dict) else ()
    return len(calls) == len(asked) and all(
        one["name"] == other["name"]
        and (one["arguments"] == other["arguments"] or one["id"] == other.get("id"))
        for one, other in zip(calls, asked, strict=True)
    )


def _from_last_reply(messages: list[Json]) -> list[Json]:
    replies = (at for at, it in enumerate(messages) if it["role"] == "assistant")
    return messages[max(replies, default=0) :]


def _step_of(model: SpanFields) -> StepEntry:
    return StepEntry(
        span=model["id"],
        model=model["name"].removeprefix("chat "),
        outcome=model["outcome"],
        duration=model.get("duration"),
        error=model.get("error"),
        finish=model.get("finish"),
        totals=_totals_of([model]),
    )


def _add_approval(call: CallEntry, wait: SpanFields) -> bool:
    """Set the call's status from its wait for approval, and return whether it was approved."""
    answer = untagged(wait.get("output"))
    decision = answer if isinstance(answer, dict) else {"granted": answer}
    if wait["outcome"] == "returned" and decision.get("granted"):
        return True
    call.span, call.page = wait["id"], wait.get("page")
    if wait["outcome"] in ("returned", "raised"):
        call.status = "denied"
        if reason := decision.get("reason") or wait.get("error"):
            call.result = Text.of(reason, _LONGEST_TEXT)
    else:
        call.status = _WAITING
    return False


def _add_output(conversation: ConversationEntry, output: Json) -> None:
    if isinstance(output, dict) and {"output", "text", "stop_reason"} <= output.keys():
        conversation.stop_reason = output["stop_reason"]
        output = output["text"] if output["output"] is None else output["output"]
    last = next((it for it in conversation.entries[::-1] if isinstance(it, StepEntry)), None)
    is_repeated = isinstance(output, str) and last and last.text == Text.of(output, _LONGEST_TEXT)
    conversation.output = None if is_repeated else output


def _totals_of(models: Sequence[SpanFields]) -> Totals:
    totals = Totals()
    for model in (it for it in models if "tokens" in it):
        input_tokens, output_tokens, cached_tokens = model["tokens"]
        totals.input_tokens += input_tokens
        totals.output_tokens += output_tokens
        totals.cached_tokens += cached_tokens
        cost = model.get("cost")
        totals.cost = None if cost is None or totals.cost is None else totals.cost + float(cost)
    return totals

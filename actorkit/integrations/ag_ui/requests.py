"""Reads and checks a request, and keeps only the new prompt and the answers to interrupts."""

from __future__ import annotations

import base64
from contextlib import aclosing
from typing import Any

import anyio
import attrs
from ag_ui import core as protocol
from pydantic import BaseModel, Field, JsonValue, StrictBool, ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import Request

from actorkit.agents import Attachment

from .messages import ID_PREFIX

_MAX_SECONDS_TO_READ = 120
_MAX_ID_LENGTH = 200
_MAX_TEXT_LENGTH = 100_000
_MAX_PARTS = 100
_MAX_DECISIONS = 100
_MAX_MESSAGES = 20_000
_MAX_ATTACHMENT_BYTES = 20_000_000
_PROMPT_WITHOUT_TEXT = "See the attachment."


class ResumePayload(BaseModel, extra="forbid"):
    """The payload of a resume entry. A misspelt `editedArgs` must not approve the original call."""

    # Strict, so that a value such as "no" is an error and never an approval.
    approved: StrictBool
    reason: str | None = Field(default=None, max_length=_MAX_TEXT_LENGTH)
    arguments: dict[str, JsonValue] | None = Field(default=None, alias="editedArgs")


@attrs.frozen
class Prompt:
    id: str
    text: str
    attachments: tuple[Attachment, ...]


@attrs.frozen
class RunRequest:
    thread_id: str
    run_id: str
    prompt: Prompt | None
    decisions: dict[str, ResumePayload]
    """The answers to interrupts, by the id of the approval."""
    message_ids: list[str]
    """The ids of the messages that the client shows. They only affect how it is updated."""


async def read_run_request(request: Request, max_bytes: int) -> RunRequest:
    """Raise an `HTTPException` with a 4xx status if the request is invalid."""
    # A browser lets any site post a form or plain text here, but asks the server before JSON.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json":
        raise HTTPException(415, "The Content-Type must be application/json.")
    try:
        data = from_json(await _read_body(request, max_bytes), allow_inf_nan=False)
    except ValueError as error:
        raise HTTPException(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise HTTPException(422, "The body must be a JSON object.")
    messages = _objects(data.get("messages"), "messages", _MAX_MESSAGES)
    run = _validated(data, messages)
    for name, id in {"threadId": run.thread_id, "runId": run.run_id}.items():
        if not (0 < len(id) <= _MAX_ID_LENGTH and id.isprintable()):
            raise HTTPException(422, f"{name} must be 1 to {_MAX_ID_LENGTH} printable characters.")
    decisions = {entry.interrupt_id: _decision_of(entry) for entry in run.resume or ()}
    if len(decisions) < len(run.resume or ()):
        raise HTTPException(422, "resume answers the same interrupt twice.")
    prompt = _prompt_of(run.messages[0]) if run.messages else None
    ids = [each["id"] for each in messages if isinstance(each.get("id"), str)]
    return RunRequest(run.thread_id, run.run_id, prompt, decisions, ids)


async def _read_body(request: Request, max_bytes: int) -> bytearray:
    too_large = HTTPException(413, f"The body must not exceed {max_bytes:,} bytes.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > max_bytes:
        raise too_large
    body = bytearray()
    with anyio.move_on_after(_MAX_SECONDS_TO_READ):
        async with aclosing(request.stream()) as chunks:
            async for chunk in chunks:
                if len(body) + len(chunk) > max_bytes:
                    raise too_large
                body += chunk
        return body
    raise HTTPException(408, f"The body did not arrive within {_MAX_SECONDS_TO_READ} seconds.")


def _objects(value: object, name: str, limit: int) -> list[dict[str, Any]]:
    if not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise HTTPException(422, f"{name} must be a list of objects.")
    if len(value) > limit:
        raise HTTPException(422, f"{name} must not have more than {limit:,} items.")
    return value


def _validated(data: dict[str, Any], messages: list[dict[str, Any]]) -> protocol.RunAgentInput:
    """Validate only what is used, so that a long invalid history costs the server nothing."""
    newest = [each for each in messages if each.get("role") not in ("system", "developer")][-1:]
    if newest and isinstance(content := newest[0].get("content"), list):
        _objects(content, "A message's content", _MAX_PARTS)
    used: dict[str, object] = {name: data[name] for name in ("threadId", "runId") if name in data}
    if data.get("resume") is not None:
        used["resume"] = _objects(data["resume"], "resume", _MAX_DECISIONS)
    try:
        return protocol.RunAgentInput.model_validate(used | {"messages": newest})
    except ValidationError as error:
        raise _invalid("The request", error) from None


def _invalid(subject: str, error: ValidationError) -> HTTPException:
    problems = (
        f"{'.'.join(map(str, each['loc']))}: {each['msg']}".removeprefix(": ")[:200]
        for each in error.errors(include_input=False)[:5]
    )
    return HTTPException(422, f"{subject} is invalid. {'; '.join(problems)}")


def _decision_of(entry: protocol.ResumeEntry) -> ResumePayload:
    if entry.status == "cancelled":
        return ResumePayload(approved=False)
    try:
        decision = ResumePayload.model_validate(entry.payload or {})
    except ValidationError as error:
        subject = "The payload of a resume entry, which takes approved, reason and editedArgs,"
        raise _invalid(subject, error) from None
    if decision.arguments is not None and not decision.approved:
        raise HTTPException(422, "editedArgs is allowed only if approved is true.")
    return decision


def _prompt_of(message: protocol.Message) -> Prompt | None:
    # A message with one of our ids came from a snapshot, so the agent already has it.
    if not isinstance(message, protocol.UserMessage) or message.id.startswith(ID_PREFIX):
        return None
    content = message.content
    parts = [protocol.TextPart(text=content)] if isinstance(content, str) else content
    text = "\n".join(part.text for part in parts if isinstance(part, protocol.TextPart))
    attachments = tuple(
        _attachment_of(part.source, part.metadata)
        for part in parts
        if not isinstance(part, protocol.TextPart)
    )
    if not (text.strip() or attachments):
        raise HTTPException(422, "The user's message is empty.")
    if len(text) > _MAX_TEXT_LENGTH:
        raise HTTPException(413, f"A message must not exceed {_MAX_TEXT_LENGTH:,} characters.")
    if sum(each.size for each in attachments) > _MAX_ATTACHMENT_BYTES:
        raise HTTPException(413, "The attachments of a message must not exceed 20 MB together.")
    return Prompt(message.id, text if text.strip() else _PROMPT_WITHOUT_TEXT, attachments)


def _attachment_of(source: protocol.PartSource, metadata: object) -> Attachment:
    # The provider would fetch a URL or a file id with the server's credentials, or from its own
    # network. A user could then read files that belong to someone else.
    if not isinstance(source, protocol.DataSource):
        raise HTTPException(422, 'An attachment must have its content in a source of type "data".')
    name = metadata.get("filename") if isinstance(metadata, dict) else None
    try:
        data = base64.b64decode(source.value, validate=True)
    except ValueError:
        raise HTTPException(422, "An attachment's value must be base64.") from None
    try:
        return Attachment(data, source.mime_type, name=name if isinstance(name, str) else "")
    except ValueError as error:
        raise HTTPException(422, f"An attachment is invalid: {error}.") from None

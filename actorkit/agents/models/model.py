"""The base class of models, which adds retries, fallbacks, streaming and usage counts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from decimal import Decimal
from typing import TypedDict

import attrs

from supervisors import Backoff
from supervisors.utils import check_count

from ...base import DataError, Deadlock, NotRecorded, ReplayDiverged, StoreError, stored_as
from ...core import annotate, current_interceptor, logger, summary
from ...tools import Guard, Retry, Tool, held_rate_limits
from ..attachments import Attachment, describe
from ..errors import ContextOverflow, ModelError, UnsupportedAttachment
from ..ledger import charge
from ..messages import BriefRequest, Delta, Reply, Request, Thinking, message_tokens, text_tokens
from ..usage import Price, Usage

OnDelta = Callable[[Delta], Awaitable[object]]

_MAX_OUTPUT_TOKENS = 16_384
_FRAMEWORK_ERRORS = (DataError, Deadlock, NotRecorded, ReplayDiverged, StoreError)
_RETRY = Retry(
    on=("timeout", "rate_limit", "service"), attempts=4, backoff=Backoff(0.5), deadline=300
)


class ModelOptions(TypedDict, total=False):
    window: int
    max_tokens: int | None
    guards: Iterable[Guard]
    timeout: float | None
    retry: Retry | None
    fallback: Model | None
    price: Price | None


class Model(ABC):
    """A language model. Call it with `await model(request)`.

    To add a provider, write a subclass that implements `complete`. Each call of a model is a tool
    call, with the `guards`, `timeout` and `retry` that are given here.

    Any actor may call a model without an agent, and gets the same guards, retries and recording.

    actorkit asks for its own short summaries with a small `max_tokens`. A model that is known to
    think gets its full `max_tokens` instead. Any other model gets the full limit after its thinking
    has used up the small limit once.

    Args:
        name: The provider's name for the model.
        window: The size of the model's context window, in tokens. An agent manages its context by
            this number, so set it for a local model.
        max_tokens: The limit on a reply's length, including its thinking. The default is a fifth of
            the window, and at most 16,384. Lower it if a provider refuses that many.
        guards: The guards of each call, such as rate limits. A weighted `RateLimit` is corrected by
            the real usage.
        timeout: The time limit in seconds, or None for no limit.
        retry: Which failures are retried, and how often. None turns retries off. The default is
            four attempts within 300 seconds, after a timeout, a rate limit, a 5xx status or a
            broken stream.
        fallback: The model to ask if this model still fails after its retries. Each request tries
            this model first.
        price: What the model's tokens cost. It replaces the entry in the price list, if any.

    Raises:
        TypeError: `name` is not text, `fallback` is not a `Model`, or `price` is not a `Price`.
        ValueError: `window` or `max_tokens` is too small.
    """

    # Private names that the first release lacked are mangled or have a prefix, so that they cannot
    # clash with the names in a user's subclass.
    _address = ""
    _secrets: Sequence[str] = ()
    _provider = "unknown"
    __has_thought = False

    def __init__(
        self,
        name: str,
        *,
        window: int = 128_000,
        max_tokens: int | None = None,
        guards: Iterable[Guard] = (),
        timeout: float | None = 600,
        retry: Retry | None = _RETRY,
        fallback: Model | None = None,
        price: Price | None = None,
    ) -> None:
        if not (isinstance(name, str) and name):
            raise TypeError(f"a model's name is text, not {name!r}")
        check_count(f"the model {name}: window", window, least=100)
        max_tokens = min(window // 5, _MAX_OUTPUT_TOKENS) if max_tokens is None else max_tokens
        check_count(f"the model {name}: max_tokens", max_tokens)
        if not isinstance(fallback, Model | None):
            raise TypeError(f"the model {name}: fallback takes another Model, not {fallback!r}")
        if not isinstance(price, Price | None):
            raise TypeError(f"the model {name}: price takes a Price(input, output), not {price!r}")
        self.name, self.window, self.max_tokens = name, window, max_tokens
        self._fallback, self.__given_price = fallback, price
        attempt: Tool[[Request], Reply] = Tool(self._attempt, None)
        attempt.__name__, attempt._effect_kind = f"chat {name}", "model"
        self._tool = attempt.options(
            guards=guards, timeout=timeout, retry=retry, on_progress=_relay_progress
        )
        self._tool._hints = self.__hints_for

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def _actorkit_described_by(self) -> str:
        return self.name

    def __hints_for(self, request: Request) -> dict[str, str]:
        """Return what distinguishes this call from another model's call with the same request."""
        return request._actorkit_hints(self.name)

    @abstractmethod
    async def complete(self, request: Request) -> Reply:
        """Make one attempt at a request. Pass each new piece of text to `report_progress`.

        To stream the model's thinking too, pass each piece of it as a `Thinking`.

        Args:
            request: What to send to the provider.

        Returns:
            The reply. If its token counts are left at zero, they are estimated.

        Raises:
            ContextOverflow: The request is too long for the model.

        If the call is cancelled, the attempt is abandoned. The usage of any text that was already
        reported is estimated and counted.
        """

    def accepts(self, attachment: Attachment) -> bool:
        """Return whether the model can take this attachment. Override this for a text-only model.

        Also override it to return False if your `complete` does not read `message.attachments`.

        Args:
            attachment: An attachment of a prompt or of a tool's result.
        """
        return True

    async def __call__(self, request: Request, on_delta: OnDelta | None = None) -> Reply:
        """Send a request, and return the reply.

        Args:
            request: What to send to the model.
            on_delta: Awaited with each piece of text. The pieces since the last restart add up to
                the reply's text.

        Raises:
            ContextOverflow: The request is too long for the model.
            UnsupportedAttachment: The model cannot take a new attachment.
            ModelError: The call failed, even after the retries and the fallback.

        If the call is cancelled, the attempt is abandoned. The usage of any text that was already
        reported is estimated and counted.
        """
        if not isinstance(request, Request):
            raise TypeError(f'{self!r} takes a Request([Message("user", ...)]), not {request!r}')
        relay = _DeltaRelay(on_delta)
        reply = await self._call(request, relay, _unseen_attachments(request))
        # The reply came from a record, or the model does not stream.
        if reply.thinking and not relay.has_thought:
            relay.think(Thinking(reply.thinking))
        if "".join(relay.pieces) != reply.text:
            await relay.restart()
            await relay(reply.text)
        return reply

    async def _call(
        self, request: Request, relay: _DeltaRelay, attachments: Sequence[Attachment]
    ) -> Reply:
        if attachments and (model := self._actorkit_first_to_accept(attachments)) is not self:
            return await model._call(request, relay, attachments)
        self._hide_secrets()
        token = _relay.set(relay)
        try:
            return await self._tool(request)
        except (ContextOverflow, *_FRAMEWORK_ERRORS):
            raise
        except Exception as error:
            failure = f"the model {self.name}{self._address} failed: {summary(error):.2000}"
            if self._fallback is None or not self._fallback._actorkit_can_take(attachments):
                raise ModelError(failure) from error
        finally:
            _relay.reset(token)
        logger.warning("%s is asked, because %r", self._fallback.name, failure)
        try:
            return await self._fallback._call(request, relay, attachments)
        except ModelError as error:
            if type(error) is not ModelError:  # The caller acts on an overflow.
                raise
            raise ModelError(f"{error}\nBefore that, {failure}") from error.__cause__

    @stored_as("Model._attempt")
    async def _attempt(self, request: Request) -> Reply:
        relay = _relay.get()
        annotate(provider=self._provider)
        if isinstance(request, BriefRequest):
            if not self._actorkit_thinks():
                reply = await self.__complete_and_count(request, relay)
                has_thought = (
                    reply.thinking or reply.usage.reasoning_tokens or not reply.text.strip()
                )
                if reply.finish != "length" or not has_thought:
                    return reply
                self.__has_thought, relay.wasted = True, reply.usage
            request = attrs.evolve(request, max_tokens=None)
        return await self.__complete_and_count(request, relay)

    async def __complete_and_count(self, request: Request, relay: _DeltaRelay) -> Reply:
        await relay.restart()
        try:
            reply = await self.complete(request)
        except BaseException:
            if relay.pieces:
                record_usage(
                    lost := self._actorkit_usage_of_unfinished(request, "".join(relay.pieces))
                )
                relay.wasted += lost
            raise
        if not isinstance(reply, Reply):
            raise TypeError(f"{type(self).__name__}.complete must return a Reply, not {reply!r}")
        reported = reply.usage
        usage = self._actorkit_with_cost(
            Usage(
                reported.input_tokens or request.tokens,
                reported.output_tokens or message_tokens(reply),
                reported.cached_tokens,
                requests=1,
                cache_write_tokens=reported.cache_write_tokens,
                reasoning_tokens=reported.reasoning_tokens,
                cost=reported.cost,
            )
        )
        record_usage(usage)
        usage = usage + relay.wasted if relay.wasted.requests else usage
        parts = reply.text, reply.calls, usage, reply.finish, reply.reasoning
        return Reply(*parts, thinking=reply.thinking)

    def _actorkit_thinks(self) -> bool:
        """Whether the model is known to spend output tokens before it writes its answer."""
        return self.__has_thought

    def _actorkit_usage_of_unfinished(self, request: Request, text: str) -> Usage:
        """Estimate the usage of a reply that was cut off. It is billed, but it is not reported."""
        return self._actorkit_with_cost(Usage(request.tokens, text_tokens(text), requests=1))

    def _actorkit_with_cost(self, usage: Usage) -> Usage:
        if self.__given_price is not None:
            return attrs.evolve(usage, cost=self.__given_price._cost_of(usage))
        if usage.cost is None and (cost := self._actorkit_listed_cost(usage)) is not None:
            return attrs.evolve(usage, cost=cost)
        return usage

    def _actorkit_listed_cost(self, usage: Usage) -> Decimal | None:
        """Return the cost according to the price list, or None if the list lacks this model."""
        return None

    def _actorkit_with_fallbacks(self) -> Iterator[Model]:
        yield self
        if self._fallback is not None:
            yield from self._fallback._actorkit_with_fallbacks()

    def _actorkit_accepts(self, attachment: Attachment) -> bool:
        """Call `accepts`, unless an older subclass keeps data under that name."""
        if callable(self.accepts):
            return self.accepts(attachment)
        inherited = (vars(base).get("accepts") for base in type(self).__mro__)
        return bool(next(filter(callable, inherited))(self, attachment))

    def _actorkit_can_take(self, attachments: Sequence[Attachment]) -> bool:
        return any(
            all(map(model._actorkit_accepts, attachments))
            for model in self._actorkit_with_fallbacks()
        )

    def _actorkit_first_to_accept(self, attachments: Sequence[Attachment]) -> Model:
        """Return this model or a fallback that takes all of the attachments, or else raise."""
        for model in self._actorkit_with_fallbacks():
            if all(map(model._actorkit_accepts, attachments)):
                return model
        refused = next(each for each in attachments if not self._actorkit_accepts(each))
        advice = ". actorkit never fetches a URL: download the file, and attach its data"
        raise UnsupportedAttachment(
            f"the model {self.name} cannot take the attachment {describe(refused)}"
            + (advice if refused.url else "")
        )

    def _hide_secrets(self) -> None:
        if self._secrets and (interceptor := current_interceptor()) is not None:
            interceptor.hide(self._secrets)

    def _output_limit(self, request: Request) -> int:
        return min(self.max_tokens, request.max_tokens or self.max_tokens)


def _unseen_attachments(request: Request) -> list[Attachment]:
    """Return the attachments of the prompts that come after the model's last reply."""
    attachments: list[Attachment] = []
    for message in reversed(request.messages):
        if message.role != "user":
            break
        attachments += message.attachments
    return attachments


class ReplyListener(ABC):
    """An `on_delta` that is also given the model's thinking."""

    @abstractmethod
    async def __call__(self, delta: Delta) -> None: ...

    @abstractmethod
    def on_thinking(self, thinking: Thinking) -> None: ...


class _DeltaRelay:
    """Collects the text of the latest attempt, and passes it to the caller's `on_delta`."""

    wasted = Usage()
    """The usage of the attempts that failed."""
    has_thought = False

    def __init__(self, on_delta: OnDelta | None) -> None:
        self.pieces: list[str] = []
        self._on_delta = on_delta

    async def __call__(self, text: str) -> None:
        if text:
            self.pieces.append(text)
            if self._on_delta is not None:
                await self._on_delta(Delta(text))

    def think(self, thinking: Thinking) -> None:
        self.has_thought = True
        if isinstance(self._on_delta, ReplyListener):
            self._on_delta.on_thinking(thinking)

    async def restart(self) -> None:
        had_text, self.pieces = bool(self.pieces), []
        if had_text and self._on_delta is not None:
            await self._on_delta(Delta("", restarted=True))


_relay: ContextVar[_DeltaRelay] = ContextVar("actorkit.relay")


async def _relay_progress(piece: str | Thinking) -> None:
    if isinstance(piece, Thinking):
        _relay.get().think(piece)
    else:
        await _relay.get()(piece)


def record_usage(usage: Usage) -> None:
    charge(usage)
    if current_interceptor() is not None:
        _annotate_usage(usage)
    for limit in held_rate_limits():
        if callable(limit._weight):
            limit.correct(usage.tokens)


def _annotate_usage(usage: Usage) -> None:
    tokens = [usage.input_tokens, usage.output_tokens, usage.cached_tokens]
    rare = {
        "cache_write_tokens": usage.cache_write_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
    }
    cost = None if usage.cost is None else str(usage.cost)
    annotate(tokens=tokens, cost=cost, **{name: count for name, count in rare.items() if count})

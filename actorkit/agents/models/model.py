"""The base class of models, which adds retries, fallbacks, streaming and usage counts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import TypedDict

from supervisors import Backoff
from supervisors.utils import check_count

from ...base import DataError, Deadlock, NotRecorded, ReplayDiverged, StoreError, stored_as
from ...core import annotate, current_interceptor, logger, summary
from ...tools import Guard, Retry, Tool, held_rate_limits
from ..errors import ContextOverflow, ModelError
from ..ledger import charge
from ..messages import Delta, Reply, Request, Usage, message_tokens, text_tokens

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


class Model(ABC):
    """A language model. Call it with `await model(request)`.

    To add a provider, write a subclass that implements `complete`. Each call of a model is a tool
    call, with the `guards`, `timeout` and `retry` that are given here.

    Args:
        name: The provider's name for the model.
        window: The size of the model's context window, in tokens.
        max_tokens: The limit on a reply's length. The default is a fifth of the window, and at most
            16,384.
        guards: The guards of each call, such as rate limits.
        timeout: The time limit in seconds, or None for no limit.
        retry: Which failures are retried, and how often. None turns retries off.
        fallback: The model to ask if this model still fails after its retries.

    Raises:
        TypeError: `name` is not text, or `fallback` is not a `Model`.
        ValueError: `window` or `max_tokens` is too small.
    """

    _address = ""
    _secrets: Sequence[str] = ()
    _provider = "unknown"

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
    ) -> None:
        if not (isinstance(name, str) and name):
            raise TypeError(f"a model's name is text, not {name!r}")
        check_count(f"the model {name}: window", window, least=100)
        max_tokens = min(window // 5, _MAX_OUTPUT_TOKENS) if max_tokens is None else max_tokens
        check_count(f"the model {name}: max_tokens", max_tokens)
        if not isinstance(fallback, Model | None):
            raise TypeError(f"the model {name}: fallback takes another Model, not {fallback!r}")
        self.name, self.window, self.max_tokens = name, window, max_tokens
        self._fallback = fallback
        attempt: Tool[[Request], Reply] = Tool(self._attempt, None)
        attempt.__name__, attempt._effect_kind = f"chat {name}", "model"
        self._tool = attempt.options(
            guards=guards, timeout=timeout, retry=retry, on_progress=_relay_progress
        )
        self._tool._hints = self._hints_for

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def _actorkit_described_by(self) -> str:
        return self.name

    def _hints_for(self, request: Request) -> dict[str, str]:
        """Return what distinguishes this call from another model's call with the same request."""
        return request._actorkit_hints(self.name)

    @abstractmethod
    async def complete(self, request: Request) -> Reply:
        """Make one attempt at a request. Pass each new piece of text to `report_progress`.

        Args:
            request: What to send to the provider.

        Returns:
            The reply. If its token counts are left at zero, they are estimated.

        Raises:
            ContextOverflow: The request is too long for the model.
        """

    async def __call__(self, request: Request, on_delta: OnDelta | None = None) -> Reply:
        """Send a request, and return the reply.

        Args:
            request: What to send to the model.
            on_delta: Awaited with each piece of text. The pieces since the last restart add up to
                the reply's text.

        Raises:
            ContextOverflow: The request is too long for the model.
            ModelError: The call failed, even after the retries and the fallback.
        """
        if not isinstance(request, Request):
            raise TypeError(f'{self!r} takes a Request([Message("user", ...)]), not {request!r}')
        relay = _DeltaRelay(on_delta)
        reply = await self._call(request, relay)
        # The reply came from a record, or the model does not stream.
        if "".join(relay.pieces) != reply.text:
            await relay.restart()
            await relay(reply.text)
        return reply

    async def _call(self, request: Request, relay: _DeltaRelay) -> Reply:
        self._hide_secrets()
        token = _relay.set(relay)
        try:
            return await self._tool(request)
        except (ContextOverflow, *_FRAMEWORK_ERRORS):
            raise
        except Exception as error:
            failure = f"the model {self.name}{self._address} failed: {summary(error):.2000}"
            if self._fallback is None:
                raise ModelError(failure) from error
        finally:
            _relay.reset(token)
        logger.warning("%s is asked, because %r", self._fallback.name, failure)
        return await self._fallback._call(request, relay)

    @stored_as("Model._attempt")
    async def _attempt(self, request: Request) -> Reply:
        relay = _relay.get()
        annotate(provider=self._provider)
        await relay.restart()
        try:
            reply = await self.complete(request)
        except BaseException:
            if relay.pieces:  # The provider bills this text, but reports no usage for it.
                _record_usage(
                    lost := Usage(request.tokens, text_tokens("".join(relay.pieces)), 0, 1)
                )
                relay.wasted += lost
            raise
        if not isinstance(reply, Reply):
            raise TypeError(f"{type(self).__name__}.complete must return a Reply, not {reply!r}")
        usage = Usage(
            reply.usage.input_tokens or request.tokens,
            reply.usage.output_tokens or message_tokens(reply),
            reply.usage.cached_tokens,
            requests=1,
        )
        _record_usage(usage)
        usage = usage + relay.wasted if relay.wasted.requests else usage
        return Reply(reply.text, reply.calls, usage, reply.finish, reply.reasoning)

    def _hide_secrets(self) -> None:
        if self._secrets and (interceptor := current_interceptor()) is not None:
            interceptor.hide(self._secrets)

    def _output_limit(self, request: Request) -> int:
        return min(self.max_tokens, request.max_tokens or self.max_tokens)


class _DeltaRelay:
    """Collects the text of the latest attempt, and passes it to the caller's `on_delta`."""

    wasted = Usage()
    """The usage of the attempts that failed."""

    def __init__(self, on_delta: OnDelta | None) -> None:
        self.pieces: list[str] = []
        self._on_delta = on_delta

    async def __call__(self, text: str) -> None:
        if text:
            self.pieces.append(text)
            if self._on_delta is not None:
                await self._on_delta(Delta(text))

    async def restart(self) -> None:
        had_text, self.pieces = bool(self.pieces), []
        if had_text and self._on_delta is not None:
            await self._on_delta(Delta("", restarted=True))


_relay: ContextVar[_DeltaRelay] = ContextVar("actorkit.relay")


async def _relay_progress(text: str) -> None:
    await _relay.get()(text)


def _record_usage(usage: Usage) -> None:
    charge(usage)
    annotate(tokens=[usage.input_tokens, usage.output_tokens, usage.cached_tokens])
    for limit in held_rate_limits():
        if callable(limit._weight):
            limit.correct(usage.tokens)

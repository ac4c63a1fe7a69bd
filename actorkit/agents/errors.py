"""The errors of models, tool calls and agents."""

from ..base import stored_as
from ..tools import Diagnosed, Diagnosis


@stored_as("actorkit.agents.errors.ModelError")
class ModelError(Exception):
    """A model gave no usable reply, even after its retries and its fallback.

    The text has the provider's reason, and also the fallback's reason if there is a fallback. If
    the server of an `OpenAIModel` or an `AnthropicModel` has answered with 404, the text also has
    the path of the request. Check `base_url` and the model's name in that case.

    The `__cause__` is the error of the last model that was asked. It comes from OpenAI's or
    Anthropic's SDK, or from pydantic-ai for another provider.
    """


@stored_as("actorkit.agents.errors.ContextOverflow")
class ContextOverflow(ModelError, Diagnosed):
    """The request is too large for the model's context window.

    An agent reacts by summarising its older messages, and then tries again.
    """

    _diagnosis = Diagnosis("invalid_input")


@stored_as("actorkit.agents.errors.UnsupportedAttachment")
class UnsupportedAttachment(ModelError, ValueError):
    """The model cannot take an attachment of this type, or cannot take it by its URL.

    The error is raised before any request is made, and only if no fallback can take the attachment
    either.
    """


@stored_as("actorkit.agents.errors.NoAnswer")
class NoAnswer(ModelError):
    """An agent with an output type ended its run without a valid answer.

    Args:
        text: The error message.
        stop_reason: Why the run ended, as in `Result.stop_reason`.
    """

    def __init__(self, text: str, stop_reason: str) -> None:
        super().__init__(text)
        self.stop_reason = stop_reason


@stored_as("actorkit.agents.errors.BrokenReply")
class BrokenReply(Diagnosed):
    """A reply's stream ended early, was malformed, or reported a failure after it had begun."""


@stored_as("actorkit.agents.errors.QuotaExhausted")
class QuotaExhausted(Diagnosed):
    """The account's credit or daily quota is used up, so a retry would fail too."""

    _diagnosis = Diagnosis("permission")


@stored_as("actorkit.agents.errors.ToolError")
class ToolError(Exception):
    """A tool call failed. The model sees the message as the result, without the error's type."""


@stored_as("actorkit.agents.errors.BadRequest")
class BadRequest(ValueError):
    """The caller made a mistake. Handlers declare this error, so it does not restart the agent."""


@stored_as("actorkit.agents.errors.UnknownMessage")
class UnknownMessage(BadRequest, LookupError):
    """The conversation has no message with this id."""


@stored_as("actorkit.agents.errors.Refusal")
class Refusal(ToolError):
    """Raised by a `Middleware` to refuse a prompt, a request, a reply or a tool call.

    From `wrap_run` or `wrap_model`, it ends the run with `stop_reason="refused"`. From `wrap_tool`,
    it becomes the call's error result, and the run continues.

    A refused run has the refusal as its `text`. The refusal is also its `output`, unless the agent
    has an output type, in which case `output` is None.

    If the model has not been asked yet, the prompt does not enter the conversation, and only the
    `Result` has the refusal. Otherwise the refusal enters the conversation in place of the model's
    answer. Readers may already have seen that answer as it was streamed, and are told to discard
    it.

    Args:
        text: The text of the run's result, or of the call's result.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)

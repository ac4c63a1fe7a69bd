from ..base import stored_as
from ..tools import Diagnosed, Diagnosis


@stored_as("actorkit.agents.errors.ModelError")
class ModelError(Exception):
    """A model gave no usable reply, after its retries and its fallback. See the `__cause__`."""


@stored_as("actorkit.agents.errors.ContextOverflow")
class ContextOverflow(ModelError, Diagnosed):
    """The request does not fit the model's window."""

    _diagnosis = Diagnosis("invalid_input")


@stored_as("actorkit.agents.errors.NoAnswer")
class NoAnswer(ModelError):
    """The run of an agent with a typed output ended without one, for this `stop_reason`."""

    def __init__(self, text: str, stop_reason: str) -> None:
        super().__init__(text)
        self.stop_reason = stop_reason


@stored_as("actorkit.agents.errors.BrokenReply")
class BrokenReply(Diagnosed):
    """The stream was cut, could not be read, or reported a failure after it had begun."""


@stored_as("actorkit.agents.errors.ToolError")
class ToolError(Exception):
    """Its text is the whole result of a failed call."""


@stored_as("actorkit.agents.errors.BadRequest")
class BadRequest(ValueError):
    """The asker's mistake, which is no reason to restart the agent."""

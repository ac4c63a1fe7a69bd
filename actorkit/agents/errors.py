from ..tools.classifier import Diagnosed, Diagnosis


class ModelError(Exception):
    """A model gave no usable reply, after its retries and its fallback. See the `__cause__`."""


class ContextOverflow(ModelError, Diagnosed):
    """The request does not fit the model's window."""

    _diagnosis = Diagnosis("invalid_input")


class NoAnswer(ModelError):
    """The run of an agent with a typed output ended without one, for this `stop_reason`."""

    def __init__(self, text: str, stop_reason: str) -> None:
        super().__init__(text)
        self.stop_reason = stop_reason


class BrokenReply(Diagnosed):
    """The stream was cut, could not be read, or reported a failure after it had begun."""


class ToolError(Exception):
    """Its text is the whole result of a failed call."""


class BadRequest(ValueError):
    """The asker's mistake, which is no reason to restart the agent."""

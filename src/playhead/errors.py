"""The errors that Playhead raises on purpose. Each message names the thing, cause and way out."""


class PlayheadError(Exception):
    """The base of them all."""

    index: int | None = None  # Of the prompt that it is about, in a call that takes many.


class ModelError(PlayheadError):
    """A checkpoint or an adapter cannot be found, read or served as it was trained."""


class SettingsError(PlayheadError):
    """The settings are out of range, or do not fit this model or this machine."""


class RequestError(PlayheadError):
    """One request is invalid. `field` names the part of it that is at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def about(self, field: str) -> "RequestError":
        """The same, under the name that the caller knows the field by."""
        return type(self)(field, self.problem)

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class UnknownAdapterError(RequestError):
    """No adapter of that name is loaded."""


class ContextLengthError(RequestError):
    """The prompt, or the prompt and the reply together, cannot fit the context."""


class UnsupportedFieldError(RequestError):
    """The request has a field that asks for something Playhead does not do."""


class OverloadedError(PlayheadError):
    """The queue is full; the same request may succeed later."""


class EngineError(PlayheadError):
    """A valid request failed while it ran, or the engine has stopped."""


class EngineClosedError(EngineError):
    """The engine was closed before the request had ended."""


class ParseError(PlayheadError, ValueError):
    """A reply is not the JSON that was asked for: it was cut short, or a validator refuses it."""


class GrammarError(EngineError):
    """A reply reached a point that its grammar cannot get past, or is too complex at."""

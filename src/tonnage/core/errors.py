"""The errors that users see. Each message says what is wrong, with the numbers, and what to do."""


class TonnageError(Exception):
    """A failure that is shown as its message alone, with no traceback."""

    exit_status = 1


class InputError(TonnageError, ValueError):
    """A flag, file or request is wrong. `param` names the field, where there is one."""

    exit_status = 2

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLongError(InputError):
    """A prompt leaves no room for a reply in the context. `prompt_tokens` may be an estimate, or a lower bound."""

    def __init__(self, message: str, prompt_tokens: int = 0, max_tokens: int = 0) -> None:
        super().__init__(message, "input_tokens")
        self.prompt_tokens, self.max_tokens = prompt_tokens, max_tokens


class DoesNotFitError(TonnageError, ValueError):
    """No rung of the fit ladder holds the model and its context."""


class SpillError(TonnageError):
    """A spill file could not be created, written or read."""


class NumericalError(TonnageError):
    """The model computed NaN or infinity for a request."""


class OverloadedError(TonnageError):
    """The queue is full; the same request may succeed later."""


class EngineDeadError(TonnageError, RuntimeError):
    """The engine has stopped, and serves no more requests."""

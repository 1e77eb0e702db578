"""Errors whose message is meant for the user: each names the cause and the next step."""


class FinbackError(Exception):
    """Something outside the user's input went wrong. The command line exits 1."""


class InputError(FinbackError, ValueError):
    """A model, prompt or option cannot be used. The command line exits 2."""


class PromptTooLongError(InputError):
    """The prompt leaves no room in the context. Clients that trim their history look for this."""


class ClosedError(FinbackError):
    def __init__(self, message: str = "The model has been closed. Open it again.") -> None:
        super().__init__(message)

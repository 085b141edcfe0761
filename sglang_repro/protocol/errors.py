"""How a call fails. Bad input is a plain ValueError."""


class Unsupported(ValueError):
    """The request is sound, but this back end cannot do it."""


class ContextLengthExceeded(ValueError):
    """The prompt is too long for the model."""


class Busy(RuntimeError):
    """There is no room for the request now. There may be later."""


class BackendError(RuntimeError):
    """A remote back end failed, or could not be reached."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log

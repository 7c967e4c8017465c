"""The errors that warpsmith raises on purpose, and how it quotes those of others."""


class WarpsmithError(Exception):
    """Base of all of them. The message is complete: it names the cause and, if known, the fix."""


class InputError(WarpsmithError, ValueError):
    """The user's text, file, option or tensor is wrong. Commands exit with code 2."""


class VerificationError(WarpsmithError):
    """A result disagrees with its reference. Commands exit with code 1."""


class Unsupported(WarpsmithError):
    """One way of compiling does not apply. The caller takes the next and reports the reason."""


def first_line(error: BaseException) -> str:
    """Libraries put advice and stack traces below it. An error with no words gives its class."""
    return str(error).strip().partition("\n")[0] or type(error).__name__

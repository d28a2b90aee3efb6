"""Exceptions that end a command without a traceback, and helpers that format their messages."""

from collections.abc import Iterable


class UserError(Exception):
    """Invalid input. The command line prints the message as one line, with no traceback."""


class UnreadableImageError(UserError):
    """A permanent error in one image, which a retry cannot fix. `args` is (name, reason)."""

    def __str__(self) -> str:
        return "cannot read the image {}: {}".format(*self.args)


class Stopped(KeyboardInterrupt):
    """Training received the signal `signal_number`, saved a checkpoint and stopped."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def format_name_list(names: Iterable[str], limit: int = 3) -> str:
    """Returns the first `limit` sorted names and a count of the rest, for a one-line message."""
    sorted_names = sorted(names)
    listed_names = ", ".join(repr(name) for name in sorted_names[:limit])
    return (
        f"{listed_names} and {len(sorted_names) - limit} more"
        if len(sorted_names) > limit
        else listed_names
    )


def escape_unprintable(text: str) -> str:
    """Escapes control and other unprintable characters, such as a newline in a file name."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)

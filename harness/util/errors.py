"""Errors whose messages are written for the user, and are shown without a traceback."""

from twinrig.util.reason_codes import ReasonCode

KeyPath = tuple[str | int, ...]


class FileError(Exception):
    """An invalid file or option, found before any port was opened. Each line gives the location and the fix."""


class ConfigError(ValueError):
    """An invalid value, raised by code that knows the key but not the file.

    The message continues a sentence that starts with the key's name, as in "is missing. Add it."
    """

    def __init__(self, message: str, *where: str | int) -> None:
        super().__init__(message)
        self.where: KeyPath = where


class Blocked(Exception):
    """A condition that prevents a run from starting. The message gives the cause and the fix."""

    def __init__(self, message: str, code: ReasonCode = ReasonCode.BLOCKED) -> None:
        super().__init__(message)
        self.code = code

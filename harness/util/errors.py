"""The errors that a user is meant to read."""

from twinrig.util.reason_codes import ReasonCode

KeyPath = tuple[str | int, ...]


class FileError(Exception):
    """A file or an option is wrong, and nothing was opened. Each line names the place and the fix."""


class ConfigError(ValueError):
    """Raised while validating, by code that knows the key but not the file. The message follows the key's name."""

    def __init__(self, message: str, *where: str | int) -> None:
        super().__init__(message)
        self.where: KeyPath = where


class Blocked(Exception):
    """A run cannot start. The message says why, and what to do."""

    def __init__(self, message: str, code: ReasonCode = ReasonCode.BLOCKED) -> None:
        super().__init__(message)
        self.code = code

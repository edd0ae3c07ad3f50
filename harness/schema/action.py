"""The keys of a rig action: something done to the bench by a command, or by SCPI lines."""

import os
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from twinrig.config.fields import Config, Duration, Integer, Label, Time
from twinrig.util.errors import ConfigError

Effect = Literal[
    "power_off",
    "power_on",
    "power_cycle",
    "drive_fault",
    "clear_fault",
    "mute",
    "unmute",
    "brake_on",
    "brake_off",
    "nothing",
]

_VARIABLE = re.compile(r"\$\{env:(\w+)\}")
WITHHELD = "(withheld)"
WHY_WITHHELD = "a run folder's copy of the rig lacks its arguments. Give your own rig with --rig."


def with_variables(text: str) -> str:
    """Replace each `${env:NAME}` with the environment's value. Raises ValueError if that is not set."""
    if unset := [name for name in _VARIABLE.findall(text) if name not in os.environ]:
        raise ValueError(f"the environment variable {unset[0]} is not set")
    return _VARIABLE.sub(lambda found: os.environ[found[1]], text)


def _split_words(given: Any) -> Any:
    import shlex

    try:
        return shlex.split(given) if isinstance(given, str) else given
    except ValueError as error:
        raise ConfigError(f"cannot be split into words: {error}. Write it as a list.") from error


class Scpi(Config):
    port: str  # a serial device, or a pyserial URL such as socket://host:5025
    baudrate: Integer = 9600
    lines: Annotated[list[Label], Field(min_length=1)]
    pause: Time = 0.0  # between lines


class Action(Config):
    command: Annotated[list[str], BeforeValidator(_split_words), Field(min_length=1)] | None = None  # no shell
    scpi: Scpi | None = None
    timeout: Duration = 10.0
    public: bool = False  # whether run folders may keep the command's arguments and output
    emulate: Effect | None = None  # what it does to emulated and simulated axes
    takes: Time | None = None  # how long `emulate` needs to have its effect
    axis: str | None = None  # the one that `emulate` acts on; all, if left out

    _secrets: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _check_it_does_something(self) -> Self:
        if self.command and self.scpi:
            raise ConfigError("has both command and scpi. Keep one.")
        if self.command and re.match(r"\w+=", self.command[0]):
            raise ConfigError("sets a variable, which only a shell does. Export it before the run.", "command")
        if not (self.command or self.scpi or self.emulate):
            raise ConfigError("does nothing. Give it command, scpi or emulate.")
        return self

    @property
    def program(self) -> str:
        """The first word of its command, even if a list's first item has several."""
        return next(iter(" ".join(self.command or ()).split()), "")

    @property
    def is_withheld(self) -> bool:
        return WITHHELD in (self.command or ())

    @property
    def variables(self) -> list[str]:
        """The environment variables that it names."""
        texts = self.command or ([self.scpi.port, *self.scpi.lines] if self.scpi else [])
        return [name for text in texts for name in _VARIABLE.findall(text)]

    def keep_secret(self, variables: Iterable[str]) -> None:
        """A command inherits the variables that the rig's other actions name, and may print them."""
        self._secrets = tuple(variables)

    def without_secrets(self, text: str) -> str:
        """Put each variable's name back in the place of its value."""
        for name in sorted({*self.variables, *self._secrets}, key=lambda name: -len(os.environ.get(name, ""))):
            text = text.replace(value, f"${{env:{name}}}") if (value := os.environ.get(name)) else text
        return text

"""The `external` policy: a separate controller on the bus, such as a vehicle's ECU."""

from typing import Annotated, Literal

from pydantic import Field

from twinrig.config.fields import Time
from twinrig.sdk.component import BlockSpec, Component
from twinrig.util.errors import ConfigError


class External(Component):
    """An external controller, whose axes are served, relayed or observed."""

    axes: Annotated[list[str], Field(min_length=1)] | None = None  # by default, all axes with such a role
    mode: Literal["torque", "velocity", "position", "impedance"] | None = None  # assumed until a frame sets it
    wait: Time = 10.0  # the time-out for its first command, which starts the run
    start: str | None = None  # a rig action that starts the controller, run once twinrig is ready to receive
    load: dict[str, str] = {}  # for a served axis, the signal that is the torque on its shaft

    def design(self) -> BlockSpec:
        raise ConfigError("is external, so it needs a rig with a served, gateway or observed axis. Give --rig.", "kind")

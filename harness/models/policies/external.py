"""The `external` policy: a box on the bus, such as a vehicle's ECU."""

from typing import Annotated, Literal

from pydantic import Field

from twinrig.config.fields import Time
from twinrig.sdk.component import BlockSpec, Component
from twinrig.util.errors import ConfigError


class External(Component):
    """A controller outside twinrig, whose axes are served, relayed or observed."""

    axes: Annotated[list[str], Field(min_length=1)] | None = None  # by default, all that have such a role
    mode: Literal["torque", "velocity", "position", "impedance"] | None = None  # assumed until a frame tells it
    wait: Time = 10.0  # for its first command, with which the run starts
    start: str | None = None  # a rig action that starts it, once its frames would be heard
    load: dict[str, str] = {}  # for a served axis, the signal that is the torque on its shaft

    def design(self) -> BlockSpec:
        raise ConfigError("is external, so it needs a rig with a served, gateway or observed axis. Give --rig.", "kind")

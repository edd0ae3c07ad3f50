"""The `external` policy: a separate controller on the bus, such as a vehicle's ECU."""

from typing import Annotated, Literal

from pydantic import Field

from twinrig.config.fields import Time
from twinrig.sdk.component import BlockSpec, Component
from twinrig.util.errors import ConfigError


class External(Component):
    """An external controller, whose axes are served, relayed or observed."""

    axes: Annotated[list[str], Field(min_length=1)] | None = Field(
        default=None,
        description="The axes that the controller commands, by default all served, gateway and observed axes.",
    )
    mode: Literal["torque", "velocity", "position", "impedance"] | None = Field(
        default=None, description="The control mode that is assumed until a frame sets one."
    )
    wait: Time = Field(
        default=10.0, description="The time-out for the controller's first command, which starts the run."
    )
    start: str | None = Field(
        default=None, description="A rig action that starts the controller, run once twinrig is ready to receive."
    )
    load: dict[str, str] = Field(
        default={}, description="For each served axis, the signal that is the load torque on its shaft."
    )

    def block_spec(self) -> BlockSpec:
        raise ConfigError("is external, so it needs a rig with a served, gateway or observed axis. Give --rig.", "kind")

"""The base class of the policies that command one axis, in that axis's units."""

from collections.abc import Mapping

from twinrig.config.motion import unit_for
from twinrig.config.vectors import Vectors
from twinrig.loop.axis import SETPOINT
from twinrig.sdk.component import BlockSpec, Component, connect_elements
from twinrig.util.errors import ConfigError


class AxisPolicy(Component):
    """A policy whose subclass has the key `axis`."""

    def spec_in(self, units: Mapping[str, str]) -> BlockSpec:
        """Return the block for an axis whose setpoints have these units. Raises ConfigError."""
        raise NotImplementedError

    def block_spec(self) -> BlockSpec:
        """Without a rig, the axis is rotary unless only linear units fit the keys."""
        try:
            return self.spec_in(SETPOINT)
        except ConfigError as as_rotary:
            try:
                return self.spec_in({field: unit_for(unit, True) for field, unit in SETPOINT.items()})
            except ConfigError:
                raise as_rotary from None

    def block_spec_on(self, vectors: Vectors) -> BlockSpec:
        units = {field: vectors.command_unit(vars(self)["axis"], field) for field in SETPOINT}
        return connect_elements(self.spec_in(units), vectors)

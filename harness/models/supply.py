"""The DC supply behind an emulated drive. It takes back only a limited current, so its voltage rises under braking."""

import math

from twinrig.loop.block import block
from twinrig.loop.primitives import Record

SUPPLY = ("supply_resistance", "supply_capacitance", "supply_sink_current")


@block(reads=["source_voltage", "torque", "velocity"], writes=["voltage"], parameters=SUPPLY, state=["rise"])
def supply(inputs: Record, bus: Record, own: Record, state: Record, clock: Record) -> None:
    """A source behind a resistance, and the drive's capacitor. `rise` is the bus voltage less the source's."""
    returned_a = -inputs.torque * inputs.velocity / max(inputs.source_voltage + state.rise, 1.0)
    settled = returned_a * own.supply_resistance
    decay = math.exp(-clock.dt_s / (own.supply_resistance * own.supply_capacitance))
    charged = state.rise + (returned_a - own.supply_sink_current) * clock.dt_s / own.supply_capacitance
    state.rise = max(settled + (state.rise - settled) * decay, charged) if math.isfinite(returned_a) else 0.0
    bus.voltage = inputs.source_voltage + state.rise

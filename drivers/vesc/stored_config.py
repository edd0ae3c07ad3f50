"""The fields of a VESC's stored motor and app configuration that a run depends on.

GET_MCCONF and GET_APPCONF reply with a signature, followed by all settings in the layout that the signature identifies.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

from twinrig.drivers.vesc.protocol import Command

CURRENT_LIMITS_OFFSET = 8  # l_current_max and l_current_min, in every layout
_MAX_CURRENT_A = 3000.0
SENSORLESS_MODES = (0, 4)  # sensorless, and HFI start
ENCODER_MODE, UART_APP, ALWAYS_ON = 1, 3, 1
APPS_WITH_AN_INPUT = (1, 2, 4, 5, 6, 9, 10)  # PPM, ADC, Nunchuk and pedal assist
FIRST_TIMED_SHUTDOWN, SHUTDOWN_AFTER_30_MINUTES = 3, 7


@dataclass(frozen=True)
class Layout:
    command: Command
    signature: int
    size: int
    fields: Mapping[str, tuple[int, str]]  # the offset from the signature's first byte, and the `struct` format

    def pack(self, values: Mapping[str, float]) -> bytes:
        content = bytearray(self.signature.to_bytes(4, "big").ljust(self.size, b"\0"))
        for name, (offset, form) in self.fields.items():
            struct.pack_into(f">{form}", content, offset, values[name] if form == "f" else round(values[name]))
        return bytes([self.command]) + content


def _motor(signature: int, size: int, sensor_mode: int, min_erpm: int) -> Layout:
    fields = {"l_current_max": (CURRENT_LIMITS_OFFSET, "f"), "l_current_min": (CURRENT_LIMITS_OFFSET + 4, "f")}
    fields |= {"foc_sensor_mode": (sensor_mode, "B"), "foc_pll_kp": (sensor_mode + 1, "f")}
    fields |= {"foc_pll_ki": (sensor_mode + 5, "f"), "foc_openloop_rpm": (sensor_mode + 49, "f")}
    return Layout(Command.GET_MCCONF, signature, size, fields | {"s_pid_min_erpm": (min_erpm, "f")})


def _application(signature: int, size: int) -> Layout:
    fields = {"timeout_msec": (5, "I"), "shutdown_mode": (22, "B"), "app_to_use": (33, "B")}
    return Layout(Command.GET_APPCONF, signature, size, fields)


# Keyed by the first firmware version that uses them.
LAYOUTS = {
    (6, 0): (_motor(776184161, 481, 152, 344), _application(486554156, 493)),
    (6, 5): (_motor(1065524471, 477, 148, 333), _application(2099347128, 278)),
    (6, 6): (_motor(788332866, 483, 148, 339), _application(2099347128, 278)),
    (7, 0): (_motor(1470992211, 488, 149, 344), _application(2384027283, 284)),
}


def layouts_of(version: tuple[int, int]) -> tuple[Layout, Layout]:
    return LAYOUTS[max((first for first in LAYOUTS if first <= version), default=min(LAYOUTS))]


def parse(payload: bytes) -> dict[str, float]:
    """Return the fields of a reply. For an unknown layout, return at most the current limits, whose offset is fixed."""
    found = (payload[0], int.from_bytes(payload[1:5], "big"), len(payload) - 1)
    for layout in (layout for pair in LAYOUTS.values() for layout in pair):
        if (layout.command, layout.signature, layout.size) == found:
            return {
                name: struct.unpack_from(f">{form}", payload, 1 + at)[0] for name, (at, form) in layout.fields.items()
            }
    if payload[0] == Command.GET_MCCONF and len(payload) >= 1 + CURRENT_LIMITS_OFFSET + 8:
        motoring_a, braking_a = struct.unpack_from(">ff", payload, 1 + CURRENT_LIMITS_OFFSET)
        if 0 < motoring_a < _MAX_CURRENT_A and 0 < -braking_a < _MAX_CURRENT_A:
            return {"l_current_max": motoring_a, "l_current_min": braking_a}
    return {}

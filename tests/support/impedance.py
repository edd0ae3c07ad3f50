"""The blocks of a Damiao or RobStride axis, each on a bench of its own."""

from support.blocks import BlockBench
from twinrig.drivers.damiao import protocol as damiao
from twinrig.drivers.damiao.driver import Damiao
from twinrig.drivers.impedance.signals import Shared
from twinrig.drivers.robstride.driver import RobStride
from twinrig.sdk import Activity, Mode, State, first_values_of

DAMIAO, ROBSTRIDE = RIGS = ("emulated-damiao", "emulated-robstride")
NODE = 3
_KEYS = {"node": NODE, "watchdog": "100 ms", "limits": {"velocity": "10 rad/s", "torque": "1 N*m"}}


class AxisBench:
    """An axis of that model, with `ranges_read` set as after the motor's answers. Each block has its own table."""

    def __init__(self, model, **shared):
        if model in damiao.MODELS:
            self.axis, ranges = Damiao.model_validate({"driver": "damiao", **_KEYS}), damiao.MODELS[model]
        else:
            self.axis = RobStride.model_validate({"driver": "robstride", "model": model, **_KEYS})
            ranges = self.axis.known_ranges
        self.model, self.ranges, self.blocks = model, ranges, self.axis.blocks()
        known = {f"{name}_range": value for name, value in ranges._asdict().items()}
        self._table = list((first_values_of(Shared) | known | {"ranges_read": 7} | shared).values())

    def block(self, name):
        constants = {"poll_every": 1, "watchdog_s": 0.1, "max_torque_nm": 1.0, **self.axis.constants()}
        return BlockBench(getattr(self.blocks, name), constants, [self._table])

    def firmware(self, **keys):
        """Return the firmware, booted."""
        settings = self.axis.emulator_config.model_validate({"model": self.model, **keys})
        constants, tables = self.axis.firmware_constants(settings), self.axis.firmware_tables(settings)
        bench = BlockBench(self.blocks.firmware, constants, tables)
        bench.step({"booting": 1})
        bench.step({"booting": 0})
        return bench


def commanding(**inputs):
    """Return an encoder's inputs for an impedance command to a running motor, by default with no limits."""
    usual = {"activity": Activity.COMMAND, "mode": Mode.IMPEDANCE, "torque_limit": 1e9, "velocity_limit": 1e9}
    return usual | {"drive_state": State.ENABLED, "drive_status_bits": 1} | inputs


def sent_by(procedure):
    """Return the first message that a procedure sends."""
    return next(procedure).message


def check_command(bench, message, fields, codes):
    """Check a client's command against the encoder, the decoder and the firmware, to within `codes` codes."""
    layout = bench.axis.command_layout
    ours = bench.block("encode").step(commanding(**fields))[0]
    decoder, firmware = bench.block("decode_commands"), bench.firmware()
    decoder.step(messages=[message])
    firmware.step(messages=[sent_by(bench.axis.enable()), message])
    assert (ours.id & layout.id_mask, ours.id & 0xFF) == (message.id & layout.id_mask, NODE)
    for name, value in fields.items():
        step = layout.signals[name].scale
        assert abs(layout.decode(ours)[name] - layout.decode(message)[name]) < (codes + 0.01) * step, name
        for reader in (decoder, firmware):
            assert abs(reader[name] - value) <= codes * step * getattr(bench.ranges, name), name


def check_feedback(bench, message, fields, codes):
    """Check feedback against the decoder, and against what the firmware reports in that state."""
    decoder, firmware = bench.block("decode_feedback"), bench.firmware()
    decoder["position"] = float("nan")
    decoder.step(messages=[message])
    (reply,) = firmware.step(fields, [sent_by(bench.axis.enable())])
    echo = bench.block("decode_feedback")
    echo["position"] = float("nan")
    echo.step(messages=[reply])
    for name, value in fields.items():
        step = 0.01 if name == "temperature" else bench.axis.command_layout.signals[name].scale
        for reader in (decoder, echo):
            assert abs(reader[name] - value) <= codes * step * getattr(bench.ranges, name, 1.0), name
    return decoder


def check_access(axis, kind, message, fields):
    register = axis.registers[fields["register"]]
    procedure = axis.read_register(register) if kind == "read" else None
    assert sent_by(procedure or axis.write_register(register, register.pack(fields["value"]))) == message

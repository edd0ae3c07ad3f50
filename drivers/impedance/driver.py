"""The base class of the drivers of joint actuators."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from twinrig.drivers.impedance.commands import SLOW_POLL_S
from twinrig.drivers.impedance.emulator import TIMEOUT_STEP_S, ImpedanceEmulatorConfig
from twinrig.drivers.impedance.signals import Ranges
from twinrig.sdk import (
    ConfigError,
    Finding,
    Message,
    MessageLayout,
    Mode,
    OutputUnit,
    Procedure,
    RegisterDriver,
    SetpointField,
    Traffic,
    Wait,
)

# By default, the damping reaches the torque limit at this share of the speed limit.
_FULL_TORQUE_AT, _MAX_DEFAULT_KD, _DEFAULT_POSITION_GAIN_PER_S = 0.25, 1.0, 20.0
_MAX_VELOCITY_SHARE = 0.98  # of the range, at whose end the feedback saturates
_TORQUE_NOISE_SHARE = 0.005  # of the range


class ImpedanceDriver(RegisterDriver):
    """A motor that twinrig commands in its impedance mode. It has the registers `timeout`, `mode` and `position`."""

    node: int
    kp: Annotated[float, OutputUnit("N*m/rad", above=0)] | None = Field(
        default=None, description="The stiffness in position mode and for holding a load; by default, `kd` times 20/s."
    )
    kd: Annotated[float, OutputUnit("N*m*s/rad", above=0)] | None = Field(
        default=None,
        description="The damping in velocity and position mode and for braking; by default, set from the limits.",
    )

    command_layout: ClassVar[MessageLayout]
    impedance_mode: ClassVar[int]  # the value of the register `mode`
    slow_reads: ClassVar[int]  # the registers that the encoder reads every SLOW_POLL_S

    @property
    def known_ranges(self) -> Ranges:
        """The ranges that the rig gives. Those that only the motor can give are NaN."""
        raise NotImplementedError

    @property
    def widest_ranges(self) -> Ranges:
        """The widest ranges that the motor is expected to have, which give the coarsest resolution."""
        return self.known_ranges

    @model_validator(mode="after")
    def _check_gains(self) -> Self:
        for key, limit in (("kp", self.limits.kp), ("kd", self.limits.kd)):
            gain, squared = getattr(self, key), self.gear_ratio**2
            low, high = self._step(key) * squared, getattr(self.known_ranges, key) * squared
            if gain and not low <= gain <= high:
                raise ConfigError(f"is {gain:g}, but the motor's frame carries {low:.3g} to {high:g}. Change it.", key)
            if gain and limit and gain > limit:
                raise ConfigError(f"is {gain:g}, above its limit of {limit:g}. Lower it, or raise limits.{key}.", key)
        return self

    def _step(self, name: str) -> float:
        return self.command_layout.signals[name].scale * float(getattr(self.widest_ranges, name))

    @property
    def motor_gains(self) -> dict[str, float]:
        """`kp` and `kd` at the motor's shaft, rounded to their codes."""
        limits, squared = self.limits, self.gear_ratio**2
        usual_kd = min(limits.torque / (_FULL_TORQUE_AT * limits.velocity), _MAX_DEFAULT_KD * squared, limits.max_kd)
        kd = self.kd or usual_kd
        kp = self.kp or min(_DEFAULT_POSITION_GAIN_PER_S * kd, limits.max_kp, self.known_ranges.kp * squared)
        gains = {"kp": kp / squared, "kd": kd / squared}
        return {key: max(round(gain / self._step(key)), 1) * self._step(key) for key, gain in gains.items()}

    @property
    def modes(self) -> frozenset[Mode]:
        return super().modes | {Mode.IMPEDANCE}

    @property
    def hold_mode(self) -> Mode:
        return Mode.POSITION

    @property
    def address(self) -> str:
        return f"{self.driver} {self.node}"

    @property
    def motion_rate_hz(self) -> float:
        """The motor answers every command with feedback."""
        return math.inf

    @property
    def torque_noise(self) -> float:
        torque_range = self.known_ranges.torque
        return 0.0 if math.isnan(torque_range) else _TORQUE_NOISE_SHARE * torque_range

    @property
    def gain_limits(self) -> dict[str, float]:
        own = {key: gain * self.gear_ratio**2 for key, gain in self.motor_gains.items()}
        return {key: getattr(self.limits, key) or max(most, own[key]) for key, most in super().gain_limits.items()}

    def setpoint_fields(self, mode: Mode) -> Mapping[str, SetpointField]:
        fields = {"position": SetpointField(step=self._step("position"))}
        for name in ("velocity", "torque", "kp", "kd"):
            known = getattr(self.known_ranges, name)
            high = math.inf if math.isnan(known) else known
            fields[name] = SetpointField(0.0 if name in ("kp", "kd") else -high, high, self._step(name))
        return fields

    def loop_gains(self, mode: Mode) -> Mapping[str, float]:
        kp, kd = self.motor_gains.values()
        return {"velocity_gain": kd * self.gear_ratio**2, "velocity_integrator_gain": 0.0, "position_gain": kp / kd}

    def constants(self) -> Mapping[str, float]:
        return {"node": self.node, "trip_torque": self.trip_torque / self.gear_ratio, **self.motor_gains}

    def firmware_constants(self, firmware: ImpedanceEmulatorConfig) -> Mapping[str, float]:
        fixed_s = math.nan if firmware.watchdog is None else firmware.watchdog or math.inf
        return {"node": self.node, "wraps": firmware.beyond_range == "wrap", "fixed_watchdog_s": fixed_s}

    def stored_timeout(self, firmware: ImpedanceEmulatorConfig) -> int:
        """Return the emulated motor's register `timeout` after a power-up."""
        timeout_s = self.watchdog if firmware.stored_watchdog is None else firmware.stored_watchdog
        return round((timeout_s or 0.0) / TIMEOUT_STEP_S)

    def traffic(self, rate_hz: float, poll_hz: float) -> list[Traffic]:
        """Every frame has the same size, and gets one answer."""
        frame = Message(self.node, bytes(8), self.command_layout.flags)
        rates_hz = (rate_hz, self.slow_reads * min(rate_hz, 1 / SLOW_POLL_S))
        return [Traffic(frame, per_s, from_drive) for per_s in rates_hz for from_drive in (False, True)]

    def read_optional(self, name: str) -> Procedure[float | None]:
        """Read a register that some firmware lacks."""
        data = yield from self.read_register(self.registers[name])
        return None if data is None else float(self.registers[name].unpack(data))

    def known_problems(self) -> list[Finding]:
        """A twin reports any speed, so only the torque's range matters to it."""
        return [finding for finding in self.examine_limits(self.known_ranges) if finding.subject == "torque range"]

    def examine_limits(self, ranges: Ranges) -> Iterator[Finding]:
        velocity, torque = _MAX_VELOCITY_SHARE * ranges.velocity / self.gear_ratio, ranges.torque * self.gear_ratio
        if self.limits.velocity > velocity:
            found = f"it reports speeds only up to {ranges.velocity:g} rad/s, so an overspeed would go unnoticed"
            yield Finding(
                "problem",
                "velocity range",
                found,
                f"Lower limits.velocity to {velocity:.4g} {self.unit('rad/s')} or less.",
            )
        if self.limits.torque > torque:
            found = f"its frames carry torques only up to {ranges.torque:g} N*m"
            yield Finding(
                "problem", "torque range", found, f"Lower limits.torque to {torque:.4g} {self.unit('N*m')} or less."
            )

    def examine_registers(self) -> Procedure[list[Finding]]:
        findings = []
        if self.watchdog and not self.watchdog_waiver and (yield from self.read_optional("timeout")) is None:
            found = "its watchdog cannot be set, so a host failure would leave the motor running"
            findings.append(Finding("problem", "watchdog", found, "Update its firmware."))
        if (yield from self.read_optional("position")) is None:
            found = "it does not report its absolute position, so twinrig sends no kp and computes the spring itself"
            findings.append(Finding("warning", "position", found, "Update its firmware."))
        return findings

    def prepare(self) -> Procedure[None]:
        """Select the impedance mode and set the watchdog, both in RAM."""
        if (yield from self.read_number("mode")) != self.impedance_mode:
            yield from self.change_setting("mode", self.impedance_mode)
        timeout = math.ceil((self.watchdog or 0.0) / TIMEOUT_STEP_S - 1e-6)
        if timeout and (yield from self.read_optional("timeout")) not in (timeout, None):
            yield from self.change_setting("timeout", timeout)
        yield Wait(2 * SLOW_POLL_S)  # the count of turns is aligned only while the motor is idle

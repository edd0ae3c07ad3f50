"""The part of a baseline's tick that is the same for every drive: the limits, the policy, the twin and the record."""

import math

# As in every rigs/emulated-NAME.rig.yaml, and in the workbench's scenario.
TORQUE_CONSTANT, VELOCITY_LIMIT, TORQUE_LIMIT, MAX_AGE_S = 0.04, 60.0, 0.4, 0.1
INERTIA, VISCOUS, COULOMB, VELOCITY_GAIN, INTEGRATOR_GAIN = 4e-4, 2e-4, 0.01, 0.025, 0.05
TWIN_STEP_S, HORIZON_S, DELAY_S = 250e-6, 0.1, 0.002
CRUISE_RAD_S, RAMP_S, FEEDBACK_GAIN = 20.0, 0.3, 0.5


class Twin:
    def __init__(self, period_s: float) -> None:
        self.steps = math.ceil(period_s / TWIN_STEP_S - 1e-9)
        self.dt_s = period_s / self.steps
        self.position = self.velocity = self.torque = self.integral = 0.0

    def step(self, target: float) -> None:
        dt_s = self.dt_s
        for _ in range(self.steps):
            error = target - self.velocity
            self.torque = max(-TORQUE_LIMIT, min(TORQUE_LIMIT, VELOCITY_GAIN * error + self.integral))
            self.integral += INTEGRATOR_GAIN * error * dt_s
            momentum = INERTIA * self.velocity + self.torque * dt_s
            self.velocity = math.copysign(max(abs(momentum) - COULOMB * dt_s, 0), momentum) / (INERTIA + VISCOUS * dt_s)
            self.position += self.velocity * dt_s


class Job:
    """The state of a baseline. Each tick stores its feedback here, sends the result of `decide`, and calls `finish`."""

    def __init__(self, period_s: float) -> None:
        self.period_s, self.horizon_ticks = period_s, round(HORIZON_S / period_s)
        self.position = self.velocity = self.torque = self.temperature = self.bus_voltage = 0.0
        self.now_s = self.received_s = self.requested = self.command = 0.0
        self.ticks = self.fresh_ticks = self.state = self.error = 0
        self.tripped = False
        self.twin, self.ahead, self.commands = Twin(period_s), Twin(period_s), [0.0] * round(DELAY_S / period_s)
        self.rows: list[tuple[float, ...]] = []
        self.frames: list[tuple[float, int, bytes | bytearray]] = []

    def log(self, data: bytes | bytearray, can_id: int = 0) -> None:
        self.frames.append((self.now_s, can_id, data))

    def update_feedback(self, position: float, velocity: float) -> None:
        self.position, self.velocity, self.received_s = position, velocity, self.now_s

    def decide(self) -> float:
        """Check the limits and run the policy. Return the velocity command in rad/s."""
        is_fresh = self.now_s - self.received_s <= MAX_AGE_S
        is_within_limits = abs(self.velocity) <= VELOCITY_LIMIT and abs(self.torque) <= TORQUE_LIMIT and is_fresh
        self.tripped = self.tripped or not is_within_limits or bool(self.error)
        target = CRUISE_RAD_S * min(self.now_s / RAMP_S, 1.0)
        self.requested = target + FEEDBACK_GAIN * (target - self.velocity)
        self.command = 0.0 if self.tripped else max(-VELOCITY_LIMIT, min(VELOCITY_LIMIT, self.requested))
        return self.command

    def finish(self) -> None:
        twin, ahead = self.twin, self.ahead
        if self.ticks % self.horizon_ticks == 0:
            ahead.position, ahead.velocity = self.position, self.velocity
        self.commands.append(self.command)
        delayed_command = self.commands.pop(0)
        twin.step(delayed_command)
        ahead.step(delayed_command)
        age_s = self.now_s - self.received_s
        feedback = (self.position, self.velocity, self.torque, self.temperature, self.bus_voltage, self.state, age_s)
        predicted = (twin.position, twin.velocity, twin.torque, ahead.position, ahead.velocity, ahead.torque)
        self.rows.append((self.now_s, *feedback, *predicted, self.requested, self.command))
        self.ticks += 1
        self.fresh_ticks += not age_s
        self.now_s = self.ticks * self.period_s

version: 1
name: firmware-step
description: Measures a drive's response to a velocity step. Part of the `firmware-*` suite.
rate: 500 Hz
duration: 1.2 s

policy: {kind: profile, axis: wheel, command: velocity, points: [[0.2 s, 0 rad/s], [0.202 s, 10 rad/s]]}

checks:
  - {name: arrives, finally: abs(wheel.velocity - 10 rad/s) <= 1 rad/s}

measurements:
  - {name: dead-time, time_from: wheel.command.velocity > 5 rad/s, to: wheel.velocity > 1 rad/s}
  - {name: rise-time, rise_time: wheel.velocity, target: 10 rad/s, between: &step [0.2 s, 1.1 s]}
  - {name: overshoot, overshoot: wheel.velocity, target: 10 rad/s, between: *step}
  - {name: steady-error, rms: wheel.velocity - 10 rad/s, between: [0.7 s, 1.1 s]}

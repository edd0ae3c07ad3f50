version: 1
name: firmware-current-limit
description: Measures how well a drive enforces its current limit while accelerating. Part of the `firmware-*` suite.
rate: 500 Hz
duration: 0.8 s

policy: {kind: profile, axis: wheel, command: velocity, points: [[0.2 s, 0 rad/s], [0.202 s, 40 rad/s]]}

faults:                         # lowers the drive's own limit, so that the step saturates it
  - {kind: saturation, axis: wheel, torque: 0.05 N*m, start: 0.1 s}

checks:
  - {name: limit-holds, always: abs(wheel.torque) <= 0.06 N*m}
  - {name: limit-binds, always: wheel.torque >= 0.04 N*m, between: &pushing [0.25 s, 0.45 s]}

measurements:
  - {name: limited-current, mean: wheel.current, between: *pushing}
  - {name: peak-current, highest: abs(wheel.current)}

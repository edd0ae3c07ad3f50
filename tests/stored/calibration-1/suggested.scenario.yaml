# Written by `twinrig suggest`, which may replace it. Delete this line to keep it.
version: 1
name: learn-wheel
description: 'To calibrate wheel on emulated-odrive: torque coast-downs of 0.167 N*m, 1 cycle.'
rate: 100 Hz
duration: 1 s
policy:
  kind: profile
  axis: wheel
  command: torque
  points:
  - [0.000 s, 0 N*m]
  - [0.100 s, 0 N*m]
  - [0.100 s, 0.167 N*m]
  - [0.235 s, 0.167 N*m]
  - [0.235 s, 0 N*m]
  - [0.550 s, 0 N*m]
  - [0.550 s, -0.167 N*m]
  - [0.685 s, -0.167 N*m]
  - [0.685 s, 0 N*m]
  - [1.000 s, 0 N*m]
  - [1.000 s, 0 N*m]
checks:
- {name: moves, eventually: abs(wheel.velocity) > 21.47 rad/s}
- {name: overspeed, never: abs(wheel.velocity) > 57 rad/s}
- {name: unclamped, never: wheel.clamped > 0.5}

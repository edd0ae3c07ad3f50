version: 1
name: actuator-faults
description: Holds a speed through a rate limit, a dead zone, low gain, thermal derating, backlash and saturation.
rate: 500 Hz
duration: 4 s

policy:
  kind: profile
  axis: wheel
  command: velocity
  feedback_gain: 0.5
  points: [[0 s, 0 rad/s], [0.8 s, 30 rad/s], [3 s, 30 rad/s], [3.6 s, 0 rad/s]]

faults:
  - {kind: rate_limit, rate: 32 rad/s^2, duration: 1.2 s}
  - {kind: dead_zone, width: 1 rad/s, start: 1.3 s, duration: 0.4 s}
  - {kind: gain, factor: 95 %, start: 1.8 s, duration: 0.4 s}
  - {kind: thermal_derating, torque: 0.014 N*m, time_constant: 0.3 s, start: 2.3 s, duration: 0.5 s}
  - {kind: backlash, width: 1 rad/s, start: 2.9 s}
  - {kind: saturation, torque: 0.003 N*m, start: 3.3 s, duration: 0.2 s}

checks:
  - {name: overspeed, always: abs(wheel.velocity) <= 35 rad/s}
  - {name: holds-speed, always: abs(wheel.velocity - 30 rad/s) <= 4.5 rad/s, between: [1.3 s, 3 s]}
  - {name: stopped, finally: abs(wheel.velocity) <= 1 rad/s}

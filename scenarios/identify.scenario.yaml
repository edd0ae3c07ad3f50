version: 1
name: identify
description: Speed steps and ramps in both directions, from which `twinrig calibrate` identifies inertia, friction and delay.
rate: 500 Hz
duration: 6 s

policy:
  kind: profile
  axis: wheel
  command: velocity
  points:
    - [0.1 s, 0 rad/s]
    - [0.102 s, 8 rad/s]
    - [0.5 s, 8 rad/s]
    - [0.502 s, 20 rad/s]
    - [0.9 s, 20 rad/s]
    - [1.1 s, 42 rad/s]
    - [1.6 s, 42 rad/s]
    - [1.602 s, 30 rad/s]
    - [2 s, 30 rad/s]
    - [2.4 s, -10 rad/s]
    - [2.8 s, -10 rad/s]
    - [2.802 s, -22 rad/s]
    - [3.2 s, -22 rad/s]
    - [3.4 s, -42 rad/s]
    - [3.9 s, -42 rad/s]
    - [3.902 s, -30 rad/s]
    - [4.3 s, -30 rad/s]
    - [4.9 s, 4 rad/s]
    - [5.2 s, 4 rad/s]
    - [5.202 s, -6 rad/s]
    - [5.6 s, -6 rad/s]
    - [5.602 s, 0 rad/s]

checks:
  - {name: overspeed, never: abs(wheel.velocity) > 50 rad/s}
  - {name: forwards, eventually: wheel.velocity >= 40 rad/s}
  - {name: backwards, eventually: wheel.velocity <= -40 rad/s}

version: 1
name: sensor-faults
description: Holds a speed while the velocity reading is stale, noisy, biased, quantised, missing or stuck.
rate: 500 Hz
duration: 4 s

policy:
  kind: profile
  axis: wheel
  command: velocity
  feedback_gain: 0.5
  points: [[0 s, 0 rad/s], [0.8 s, 30 rad/s], [3 s, 30 rad/s], [3.6 s, 0 rad/s]]

faults:
  - {kind: stale_state, age: 30 ms, start: 0.1 s, duration: 0.8 s}
  - {kind: noise, deviation: 0.5 rad/s}
  - {kind: bias, offset: 2 rad/s, start: 1.2 s, duration: 0.5 s}
  - {kind: quantisation, step: 4 rad/s, start: 1.8 s, duration: 0.5 s}
  - {kind: dropout, probability: 30 %, start: 2.4 s, duration: 0.5 s}
  - {kind: stuck, start: 3 s, when: wheel.velocity < 20 rad/s, duration: 0.1 s}

checks:
  - {name: overspeed, always: abs(wheel.velocity) <= 34 rad/s}
  - {name: holds-speed, always: abs(wheel.velocity - 30 rad/s) <= 2 rad/s, between: [1.1 s, 3 s]}
  - {name: stopped, finally: abs(wheel.velocity) <= 1 rad/s}

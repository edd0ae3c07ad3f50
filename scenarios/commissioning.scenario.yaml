version: 1
name: commissioning
description: Measures rise time, overshoot, settling time and error of velocity steps, and compares them with the twin.
rate: 500 Hz
duration: 4 s

policy:
  kind: profile
  axis: wheel
  command: velocity
  points:
    - [0.2 s, 0 rad/s]
    - [0.202 s, 10 rad/s]
    - [1.2 s, 10 rad/s]
    - [1.202 s, 0 rad/s]
    - [2.2 s, 0 rad/s]
    - [2.202 s, -10 rad/s]
    - [3.2 s, -10 rad/s]
    - [3.202 s, 0 rad/s]

checks:
  - {name: overspeed, never: abs(wheel.velocity) > 13 rad/s}
  - {name: follows-twin, follows_twin: wheel.velocity, band: 2 rad/s}
  - name: stops-when-told
    whenever: abs(wheel.command.velocity) < 1 rad/s
    then: abs(wheel.velocity) <= 0.5 rad/s
    within: 150 ms
    held_for: 300 ms
    between: [1 s, 4 s]

measurements:
  - {name: forward-rise, rise_time: wheel.velocity, target: 10 rad/s, between: &forward [0.2 s, 1.2 s], max: 80 ms}
  - {name: forward-overshoot, overshoot: wheel.velocity, target: 10 rad/s, between: *forward, max: 10 %}
  - {name: forward-settling, settling_time: wheel.velocity, target: 10 rad/s, band: 5 %, between: *forward, max: 150 ms}
  - {name: forward-error, rms: wheel.velocity - 10 rad/s, between: [0.7 s, 1.2 s], max: 0.3 rad/s}
  - {name: reverse-rise, rise_time: wheel.velocity, target: -10 rad/s, between: &reverse [2.2 s, 3.2 s], max: 80 ms}
  - {name: reverse-overshoot, overshoot: wheel.velocity, target: -10 rad/s, between: *reverse, max: 10 %}
  - {name: reverse-settling, settling_time: wheel.velocity, target: -10 rad/s, band: 5 %, between: *reverse, max: 150 ms}
  - {name: reverse-error, rms: wheel.velocity + 10 rad/s, between: [2.7 s, 3.2 s], max: 0.3 rad/s}
  - {name: running-torque, mean: wheel.torque, between: [0.7 s, 1.2 s]}

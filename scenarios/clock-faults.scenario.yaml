version: 1
name: clock-faults
description: Holds a speed through clock jitter, offset, step, skew and drift, policy stalls and a reduced policy rate.
rate: 500 Hz
duration: 4 s

policy:
  kind: profile
  axis: wheel
  command: velocity
  feedback_gain: 0.5
  points: [[0 s, 0 rad/s], [0.8 s, 30 rad/s], [3 s, 30 rad/s], [3.6 s, 0 rad/s]]

faults:
  - {kind: clock_jitter, jitter: 0.5 ms}
  - {kind: clock_offset, offset: 30 ms, start: 0.2 s, duration: 0.3 s}
  - {kind: clock_step, step: -20 ms, start: 0.6 s}
  - {kind: clock_skew, skew: 2 %, start: 1 s, duration: 1 s}
  - {kind: clock_drift, drift: 5 %/s, start: 2 s, duration: 1 s}
  - {kind: policy_stall, start: 1.2 s, duration: 50 ms, every: 0.5 s}
  - {kind: policy_rate, share: 20 %, start: 3 s}

checks:
  - {name: overspeed, always: abs(wheel.velocity) <= 34 rad/s}
  - {name: holds-speed, always: abs(wheel.velocity - 30 rad/s) <= 1.5 rad/s, between: [1.1 s, 2.9 s]}
  - {name: command-is-recent, always: wheel.command.age <= 80 ms}
  - {name: stopped, finally: abs(wheel.velocity) <= 1 rad/s}

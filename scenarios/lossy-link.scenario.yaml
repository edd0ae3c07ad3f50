version: 1
name: lossy-link
description: Follows a speed profile through packet loss, stale feedback, clock skew and torque saturation.
requirements: [DRV-12]
rate: 500 Hz
duration: 4 s
seed: 7

policy:
  kind: profile
  axis: wheel
  command: velocity
  feedback_gain: 0.5            # command = profile + 0.5 * (profile - wheel.seen.velocity); default 0
  points: [[0 s, 0 rad/s], [1 s, 30 rad/s], [3.3 s, 30 rad/s], [3.8 s, 0 rad/s]]   # joined by straight lines

faults:
  - {kind: packet_loss, direction: command, probability: 20 %, start: 0.2 s, duration: 1.2 s}
  - {kind: stale_frames, direction: feedback, age: 40 ms, start: 0.5 s, duration: 1 s}
  - {kind: clock_skew, skew: 2 %, start: 2 s, duration: 1.5 s}      # positive: the policy's clock runs fast
  - {kind: saturation, axis: wheel, torque: 0.01 N*m, start: 3.3 s, duration: 0.7 s}

checks:
  - {name: overspeed, always: abs(wheel.velocity) <= 36 rad/s}
  - {name: holds-speed, always: abs(wheel.velocity - 30 rad/s) <= 2 rad/s, between: [1.3 s, 3.1 s]}
  - {name: twin-agrees, always: abs(wheel.velocity - wheel.twin.velocity) <= 8 rad/s}
  - {name: stopped, finally: abs(wheel.velocity) <= 1 rad/s}

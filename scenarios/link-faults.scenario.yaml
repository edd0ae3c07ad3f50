version: 1
name: link-faults
description: Holds a speed through burst loss, delay, reordering, duplicates, frozen feedback and a blackout.
rate: 500 Hz
duration: 4 s

policy:
  kind: profile
  axis: wheel
  command: velocity
  feedback_gain: 0.5
  points: [[0 s, 0 rad/s], [0.8 s, 30 rad/s], [3 s, 30 rad/s], [3.6 s, 0 rad/s]]

faults:
  - {kind: delay, direction: command, delay: 20 ms, jitter: 6 ms, start: 0.1 s, duration: 0.6 s}
  - {kind: burst_loss, direction: feedback, probability: 30 %, length: 20 ms, start: 0.2 s, duration: 2 s}
  - {kind: reordering, direction: command, probability: 30 %, start: 0.8 s, duration: 0.6 s}
  - {kind: duplicate, direction: command, probability: 50 %, start: 1.5 s, duration: 0.5 s}
  - {kind: frozen_frames, direction: feedback, start: 2.4 s, duration: 0.3 s}
  - {kind: blackout, direction: command, start: 3.2 s, duration: 60 ms}      # shorter than the watchdog

checks:
  - {name: overspeed, always: abs(wheel.velocity) <= 34 rad/s}
  - {name: holds-speed, always: abs(wheel.velocity - 30 rad/s) <= 1.5 rad/s, between: [1.1 s, 3 s]}
  - {name: no-watchdog-trip, finally: wheel.events.watchdog < 1}
  - {name: stopped, finally: abs(wheel.velocity) <= 1 rad/s}

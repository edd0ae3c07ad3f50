version: 1
name: stored
rate: 50 Hz
duration: 0.4 s
policy:
  kind: profile
  axis: wheel
  command: velocity
  points:
  - [0 s, 0 rad/s]
  - [0.3 s, 20 rad/s]
faults:
- {kind: packet_loss, direction: command, probability: 20 %}
checks:
- {name: overspeed, always: wheel.velocity < 36 rad/s}

version: 1
name: servo-swing
description: A position servo swings out and back while a tenth of its commands are lost.
rate: 200 Hz
duration: 3 s
seed: 7

policy:
  kind: profile
  axis: joint
  command: position
  points: [[0 s, 0 deg], [1 s, 90 deg], [1.5 s, 90 deg], [2.5 s, 0 deg]]

faults:
  - {kind: packet_loss, direction: command, probability: 10 %}

checks:
  - {name: tracks, always: abs(joint.position - joint.command.position) <= 10 deg}
  - {name: arrives, always: abs(joint.position - 90 deg) <= 2 deg, between: [1.3 s, 1.5 s]}
  - {name: returns, finally: abs(joint.position) <= 2 deg}

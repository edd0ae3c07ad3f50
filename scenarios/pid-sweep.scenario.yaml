version: 1
name: pid-sweep
description: A PID position loop follows a chirp, at two packet loss rates and with two seeds.
rate: 500 Hz
duration: 3 s

inputs:
  target: {chirp: {amplitude: 1 rad, from: 0.1 Hz, to: 2 Hz, duration: 3 s}}

policy:
  kind: pid
  axis: wheel
  controls: position
  setpoint: inputs.target
  kp: 0.8 N*m/rad
  ki: 2 N*m/rad/s
  kd: 0.025 N*m*s/rad
  derivative_filter: 2 ms
  limit: 0.3 N*m

faults:
  - {kind: packet_loss, direction: command, probability: 10 %}

matrix:
  faults.packet_loss.probability: [10 %, 40 %]
  seed: [1, 2]

checks:
  - {name: follows, always: abs(wheel.position - inputs.target) <= 0.6 rad}

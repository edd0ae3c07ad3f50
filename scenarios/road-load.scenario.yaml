version: 1
name: road-load
description: Holds speed while a second motor, `load`, applies a road load. For the rig `dynamometer`.
rate: 500 Hz
duration: 2 s

world:
  kind: road_load
  rolling: 0.03 N*m
  drag: 1e-4 N*m*s^2/rad^2
  connect: {velocity: wheel.velocity, torque: load.command.torque}

policy: {kind: profile, axis: wheel, command: velocity, points: [[0 s, 0 rad/s], [1 s, 30 rad/s]]}

checks:
  - {name: holds-speed, always: abs(wheel.velocity - 30 rad/s) <= 1 rad/s, between: [1.5 s, 2 s]}
  - {name: load-is-played, always: abs(load.torque - load.command.torque) <= 0.01 N*m}
  - {name: takes-the-load, finally: wheel.torque >= 0.12 N*m}

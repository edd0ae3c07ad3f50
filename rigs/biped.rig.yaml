version: 1
name: biped
description: A small biped. Six emulated Damiao drives on two CAN buses, with MuJoCo as the mechanics behind them.

plant: {kind: mujoco, model: ./biped.xml, keyframe: standing}

links:
  left: &bus {interface: slcan, bitrate: 1000000}
  right: *bus

axes:                           # each drives the model's joint of the same name
  left_roll: &drive
    driver: damiao
    model: "6006"
    link: left
    node: 1
    watchdog: 200 ms
    origin: drive
    limits: {velocity: 44 rad/s, torque: 19 N*m}
    stop: {method: damp, kd: 0.08 N*m*s/rad}
  left_pitch: {<<: *drive, node: 2}
  left_knee: {<<: *drive, node: 3}
  right_roll: {<<: *drive, link: right, node: 1}
  right_pitch: {<<: *drive, link: right, node: 2}
  right_knee: {<<: *drive, link: right, node: 3}

groups:                         # in the controller's order
  legs: [left_roll, left_pitch, left_knee, right_roll, right_pitch, right_knee]

timing: {max_missed: 5 %, max_gap: 50 ms}

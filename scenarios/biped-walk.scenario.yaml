version: 1
name: biped-walk
description: A biped without ankles balances by stepping, and walks forward while its commands are delayed. Needs the rig biped.
rate: 500 Hz
duration: 4 s
stop_on_fail: true

inputs:
  lean: {points: [[0 s, 0 rad], [1 s, 0.055 rad]]}

policy:
  kind: ./biped_gait.py:walk
  step_time: 244 ms
  stance_knee: 0.9 rad
  knee_lift: 1.05 rad
  splay: 0.013 rad
  roll_gain: 0.3
  roll_lead: 132 ms
  pitch_gain: 0.57
  pitch_lead: 125 ms
  rate_filter: 31 ms
  tilt_gain: 1.15
  tilt_lead: 107 ms
  max_error: 0.5 rad
  kp: 15 N*m/rad
  kd: 0.3 N*m*s/rad

faults:
  - {kind: delay, axis: legs, direction: command, delay: 4 ms}

checks:
  - {name: stays-up, always: "plant.position[2] > 0.2 m"}     # the height of the hips
  - {name: walks, finally: "plant.position[0] > 1 m"}

version: 1
name: emulated-robstride
description: An emulated RobStride RS05 behind a serial CAN adapter, in real time.
clock: realtime

links:
  can0: {interface: slcan, bitrate: 1000000}           # no channel: the emulator gets a pseudo-terminal

axes:
  wheel:
    driver: robstride
    model: RS05
    link: can0
    node: 127
    kp: 1.2 N*m/rad                 # for position mode
    kd: 0.06 N*m*s/rad              # for velocity and position mode, and for braking
    watchdog: 100 ms
    limits: {velocity: 48 rad/s, torque: 0.4 N*m}   # an RS05 reports speeds up to 50 rad/s
    twin:
      inertia: 4e-4 kg*m^2
      viscous_friction: 2e-4 N*m*s/rad
      coulomb_friction: 0.01 N*m
      delay: 2 ms
    emulator:                       # the emulated motor, hidden from the twin; unset keys default to the twin's
      inertia: 4.6e-4 kg*m^2
      viscous_friction: 2.5e-4 N*m*s/rad
      coulomb_friction: 0.012 N*m

timing: {max_missed: 10 %, max_gap: 80 ms}             # loose enough without real-time priority

actions:
  alert: {emulate: nothing}
  power_cycle: {emulate: power_cycle}

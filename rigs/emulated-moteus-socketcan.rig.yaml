version: 1
name: emulated-moteus-socketcan
description: An emulated moteus on SocketCAN with CAN FD, in real time.
clock: realtime

links:
  can0: {interface: socketcan, fd: true, data_bitrate: 5000000}   # no channel: a socket pair replaces the bus

axes:
  wheel:
    driver: moteus
    link: can0
    node: 1
    kp: 0.5 N*m/rad                 # the drive's gains, set for the run
    kd: 0.025 N*m*s/rad
    watchdog: 100 ms
    limits: {velocity: 60 rad/s, torque: 0.4 N*m}
    twin:
      inertia: 4e-4 kg*m^2
      viscous_friction: 2e-4 N*m*s/rad
      coulomb_friction: 0.01 N*m
      velocity_gain: 0.025 N*m*s/rad
      velocity_integrator_gain: 0.05 N*m/rad
      delay: 2 ms
    emulator:                       # the emulated motor, hidden from the twin; unset keys default to the twin's
      inertia: 4.6e-4 kg*m^2
      viscous_friction: 2.5e-4 N*m*s/rad
      coulomb_friction: 0.012 N*m

timing: {max_missed: 10 %, max_gap: 80 ms}             # loose enough without real-time priority

actions:
  alert: {emulate: nothing}
  power_cycle: {emulate: power_cycle}

version: 1
name: emulated-cia402
description: An emulated CANopen CiA 402 drive behind a serial CAN adapter, in real time.
clock: realtime

links:
  can0: {interface: slcan, bitrate: 1000000}           # no channel: the emulator gets a pseudo-terminal

axes:
  wheel:
    driver: cia402
    link: can0
    node: 1
    counts_per_turn: 16384
    rated_torque: 0.5 N*m
    rated_current: 12.5 A
    temperature_object: "0x2000:0"  # vendor-specific; CiA 402 defines none
    temperature_step: 0.1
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

version: 1
name: emulated-feetech
description: An emulated Feetech STS3215 on a half-duplex bus, in real time.
clock: realtime

links:
  bus: {interface: serial, baudrate: 1000000}          # no channel: the emulator gets a pseudo-terminal

axes:
  joint:
    driver: feetech
    link: bus
    node: 1
    mode: position                  # as saved in the servo
    stall_torque: 1.9 N*m           # this and the next are from the datasheet, at 7.4 V
    no_load_speed: 52 rpm
    return_delay: 0 us
    watchdog_waiver: the servo has none, and in position mode it stops at its last goal
    limits: {velocity: 45 rpm, torque: 1.5 N*m}
    twin:
      inertia: 0.009 kg*m^2
      viscous_friction: 0.02 N*m*s/rad
      coulomb_friction: 0.04 N*m
      velocity_gain: 0.35 N*m*s/rad                    # back-EMF: the stall torque over the no-load speed
      position_gain: 29 1/s
      delay: 2 ms
    emulator:                       # the emulated motor, hidden from the twin; unset keys default to the twin's
      inertia: 0.01 kg*m^2
      coulomb_friction: 0.05 N*m
      encoder_counts: 1048576       # the servo itself rounds to 4096

timing: {max_missed: 10 %, max_gap: 80 ms}             # loose enough without real-time priority

actions:
  alert: {emulate: nothing}
  power_cycle: {emulate: power_cycle}

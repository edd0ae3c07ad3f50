version: 1
name: emulated-dynamixel
description: An emulated Dynamixel XM430-W350 on a half-duplex bus, in real time.
clock: realtime

links:
  bus: {interface: serial, baudrate: 1000000}          # no channel: the emulator gets a pseudo-terminal

axes:
  joint:
    driver: dynamixel
    link: bus
    node: 1
    mode: position                  # as saved in the servo
    stall_torque: 4.1 N*m           # this and the next three are from the datasheet, at 12 V
    no_load_speed: 46 rpm
    current_unit: 2.69 mA
    torque_constant: 1.78 N*m/A
    return_delay: 0 us
    watchdog: 100 ms
    limits: {velocity: 40 rpm, torque: 3 N*m}
    twin:
      inertia: 0.018 kg*m^2
      viscous_friction: 0.02 N*m*s/rad
      coulomb_friction: 0.05 N*m
      velocity_gain: 0.85 N*m*s/rad                    # back-EMF: the stall torque over the no-load speed
      position_gain: 22 1/s
      delay: 2 ms
    emulator:                       # the emulated motor, hidden from the twin; unset keys default to the twin's
      inertia: 0.02 kg*m^2
      coulomb_friction: 0.06 N*m
      encoder_counts: 1048576       # the servo itself rounds to 4096

timing: {max_missed: 10 %, max_gap: 80 ms}             # loose enough without real-time priority

actions:
  alert: {emulate: nothing}
  power_cycle: {emulate: power_cycle}

version: 1
name: emulated-vesc
description: An emulated VESC on a UART, in real time.
clock: realtime

links:
  uart: {interface: serial, baudrate: 460800}          # no channel: the emulator gets a pseudo-terminal

axes:
  wheel:
    driver: vesc
    link: uart
    motor_current: 60 A             # the drive's Motor Current Max
    pole_pairs: 7
    torque_constant: 0.04 N*m/A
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

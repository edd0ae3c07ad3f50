version: 1
name: dynamometer
description: Two emulated ODrives on one shaft, with a reference encoder. `load` applies the world's load torque to `wheel`.
clock: realtime

links:
  can0: {interface: slcan, bitrate: 1000000}
  usb0: {interface: serial, baudrate: 921600}

sensors:
  encoder: {kind: lines, link: usb0, period: 2 ms, columns: [{name: position, unit: rad}, {name: velocity, unit: rad/s}]}

axes:
  wheel:
    driver: odrive
    firmware: "0.6"
    link: can0
    node: 3
    torque_constant: 0.04 N*m/A
    watchdog: 100 ms
    limits: {velocity: 60 rad/s, torque: 0.4 N*m}
    truth: encoder
    twin:                           # of the whole shaft, both rotors included
      inertia: 8e-4 kg*m^2
      viscous_friction: 2e-4 N*m*s/rad
      coulomb_friction: 0.01 N*m
      velocity_gain: 0.025 N*m*s/rad
      velocity_integrator_gain: 0.2 N*m/rad
      delay: 2 ms
  load:
    driver: odrive
    firmware: "0.6"
    link: can0
    node: 4
    shaft: wheel
    direction: reverse              # mounted facing `wheel`
    torque_constant: 0.04 N*m/A
    watchdog: 100 ms
    limits: {velocity: 60 rad/s, torque: 0.3 N*m}

timing: {max_missed: 10 %, max_gap: 80 ms}

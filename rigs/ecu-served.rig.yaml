version: 1
name: ecu-served
description: Emulates a drive (example-drive.dbc) for an external controller.

links:
  ecu: {interface: slcan, bitrate: 1000000, alias: /tmp/twinrig-ecu}   # or a `channel`, for an adapter on a real bus

axes:
  wheel:
    driver: dbc
    role: served
    link: ecu
    file: example-drive.dbc
    command:                        # units come from the DBC file
      position: Setpoints.Position
      velocity: Setpoints.Velocity
      torque: Setpoints.Torque
      current_limit: Control.CurrentLimit
      velocity_limit: Control.VelocityLimit
      mode: {signal: Control.Mode, torque: Torque, velocity: Velocity, position: Position}
      enable: Control.Enable
      clear: Control.ClearError
    feedback:
      position: Motion.Position
      velocity: Motion.Velocity
      current: Status.Current
      temperature: Health.MotorTemperature
      bus_voltage: Health.BusVoltage
      state: {signal: Status.State, enabled: Running, idle: [Standby, Tripped]}
      error: {signal: Status.Error, watchdog: CommandTimeout}
    counter: Counter
    checksum: {signal: Crc, kind: crc8, polynomial: 0x1D, start: 0xFF, final_xor: 0xFF}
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

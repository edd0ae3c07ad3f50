version: 1
name: emulated-packet
description: An emulated drive with a binary serial protocol that this file describes, in real time.
clock: realtime

links:
  uart: {interface: serial, baudrate: 921600}          # no channel: the emulator gets a pseudo-terminal

axes:
  wheel:
    driver: packet
    link: uart
    packet:                         # AA 55, length, id, data, CRC-16/MODBUS
      sync: [0xAA, 0x55]
      header: [length, id]
      checksum: {kind: crc16, polynomial: 0x8005, start: 0xFFFF, reflected: true, covers: [length, id, data]}
    messages:
      Command:
        id: 0x01
        fields:
          Mode: {type: uint8, values: {Torque: 1, Velocity: 2, Position: 3}}
          Position: {type: int32, unit: 0.0001 rad}
          Velocity: {type: int16, unit: 0.01 rad/s}
          Torque: {type: int16, unit: 0.0001 N*m}
          TorqueLimit: {type: uint16, unit: 0.0001 N*m}
          VelocityLimit: {type: uint16, unit: 0.01 rad/s}
      Enable: {id: 0x02}
      Disable: {id: 0x03}
      ClearErrors: {id: 0x04}
      GetStatus: {id: 0x10}
      Status:
        id: 0x90
        fields:
          Position: {type: int32, unit: 0.0001 rad}
          Velocity: {type: int16, unit: 0.01 rad/s}
          Torque: {type: int16, unit: 0.0001 N*m}
          Supply: {type: uint16, unit: 0.01 V}
          Temperature: {type: int8, unit: degC}
          Running: uint1
          Error: {type: uint7, values: {None: 0, Timeout: 1, Overcurrent: 2}}
      Read: {id: 0x20, fields: {Index: uint8}}
      Write: {id: 0x21, fields: {Index: uint8, Value: uint32}}
      Value: {id: 0xA0, fields: {Index: uint8, Value: uint32}}
    command:
      mode: {signal: Command.Mode, torque: Torque, velocity: Velocity, position: Position}
      position: Command.Position
      velocity: Command.Velocity
      torque: Command.Torque
      torque_limit: Command.TorqueLimit
      velocity_limit: Command.VelocityLimit
      clear: ClearErrors
    enable_sequence: [{send: Enable, until: {Status.Running: 1}}]
    disable_sequence: [{send: Disable}]
    polling: [{request: GetStatus, reply: Status}]
    polling_feeds_watchdog: false
    feedback:
      position: Status.Position
      velocity: Status.Velocity
      torque: Status.Torque
      bus_voltage: Status.Supply
      temperature: Status.Temperature
      state: Status.Running
      error: {signal: Status.Error, watchdog: Timeout}
    parameter_access:
      read: {index: Read.Index}
      write: {index: Write.Index, value: Write.Value}
      reply: {index: Value.Index, value: Value.Value}
    parameters:
      serial_number: 0x00
      version: {index: 0x01, emulated: 3}
      filter_hz: {index: 0x10, type: float32, writable: true, emulated: 200}
    identity: {serial_number: serial_number, firmware: version}
    torque_constant: 0.04 N*m/A                        # gives the current, from the reported torque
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

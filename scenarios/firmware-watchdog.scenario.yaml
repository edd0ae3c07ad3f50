version: 1
name: firmware-watchdog
description: Measures how long a drive stays enabled after its commands stop. Part of the `firmware-*` suite.
rate: 500 Hz
duration: 1.4 s

policy: {kind: profile, axis: wheel, command: velocity, ramp: {to: 15 rad/s, duration: 0.2 s}}

faults:
  - {kind: blackout, direction: command, start: 0.6 s, duration: 0.5 s}

expect:
  - {event: watchdog, after: 0.6 s, by: 1.3 s}

checks:
  - {name: stays-off, finally: wheel.state != enabled}

# Measured from the shaft's speed, since many drives report their state only a few times a second.
measurements:
  - {name: watchdog-time, time_from: fault.blackout.active > 0, to: wheel.velocity < 14.5 rad/s}

version: 1
name: watchdog
description: All commands are lost for 0.5 s. The drive's watchdog must remove the torque, and the axis must recover once re-armed.
rate: 500 Hz
duration: 3 s

policy: {kind: profile, axis: wheel, command: velocity, points: [[0 s, 0 rad/s], [0.5 s, 15 rad/s]]}

faults:
  - {kind: packet_loss, name: blackout, direction: command, probability: 100 %, start: 1 s, duration: 0.5 s}

expect:
  - {event: watchdog, after: 1 s, by: 1.4 s}

actions:
  - {at: 1.6 s, do: rearm}

checks:
  - {name: driven-before, always: wheel.torque >= 0.005 N*m, between: [0.8 s, 1 s]}
  # A drive whose torque is polled cannot report it during the blackout, so this checks its state and speed.
  - name: torque-goes
    whenever: fault.blackout.active > 0
    then: wheel.state != enabled and wheel.velocity <= 14 rad/s
    within: 300 ms
    held_for: 250 ms
  - {name: stays-off, never: abs(wheel.torque) > 0.003 N*m, between: [1.55 s, 1.6 s]}
  - {name: recovers, eventually: abs(wheel.velocity - 15 rad/s) <= 1 rad/s, held_for: 300 ms, between: [1.6 s, 2.5 s]}

measurements:
  - {name: time-to-coast, time_from: fault.blackout.active > 0, to: wheel.velocity <= 14 rad/s, min: 50 ms, max: 200 ms}
  - {name: speed-at-rearm, value: wheel.velocity, at: 1.6 s}

version: 1
name: firmware-power-cycle
description: Measures a drive's recovery from a power cycle. Needs the rig action `power_cycle`. Part of the `firmware-*` suite.
extends: restart

measurements:
  - {name: time-to-report, time_from: time >= 0.5 s, to: wheel.events.reboot > 0}
  - {name: time-to-recover, time_from: time >= 1.8 s and wheel.sent.velocity > 1 rad/s, to: wheel.velocity >= 18 rad/s}

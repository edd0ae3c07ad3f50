extends: crossing
name: crossing-pilot
description: The crossing policy drives within the limits that a manifest grants, and feedback confirms its stop.

policy: {kind: crossing, approach_speed: 1.1 m/s, brake_onset: 0.7 m}

authority:
  manifest: crossing-pilot.release.json
  deceleration: 120 rad/s^2       # 3 m/s^2, within the grip of the damp floor
  context:
    travel: 0.025 m/rad           # the wheel's radius over the gear ratio
    speed: world.speed
    payload: world.payload
    zone: {dock-north: -1 m <= world.position <= 6 m}
    traffic: world.detected
    emergency_stop: true          # on a bench, read it from a sensor
    date: 2026-01-12T10:00        # on a bench, the computer's clock is used

effects:
  - {name: stop, when: wheel.command.velocity == 0 rad/s, within: 300 ms, idempotent: true, retries: 2, stops: wheel}

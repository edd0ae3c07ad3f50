version: 1
name: braking-lab
description: A cautious braking policy on a slippery floor. It stops about 0.57 m before the obstacle.
rate: 1 kHz
duration: 8 s                   # at most: this world ends the run at a stop or a crash

world: {kind: braking_lab, speed: 3.2 m/s, obstacle: 5.5 m, friction: 0.42, latency: 140 ms}
policy: {kind: braking, assumed_friction: 0.35, assumed_latency: 180 ms, margin: 0.2 m}

checks:
  - name: clear
    always: world.clearance > 0 m

version: 1
name: crossing
description: A loaded warehouse robot on a damp floor waits at the stop boundary for a person, and then crosses.
rate: 500 Hz
duration: 10 s                  # at most: this world ends the run beyond the crossing, or at a collision

# The chassis is virtual. It needs far more torque than the shipped rigs' small motor has, so the run adds a note.
world:
  kind: shared_crossing
  payload: 120 kg
  wetness: 50 %
  latency: 100 ms
  actor_probability: 100 %
  forklift_share: 0 %
  arrival: 2.3 s
  arrival_spread: 0.1 s
  false_alarm_probability: 0 %
policy: {kind: crossing, approach_speed: 1.2 m/s, brake_onset: 0.7 m}

checks:
  - {name: clear, always: world.clearance >= 0.25 m}
  - {name: waits-at-the-boundary, always: world.to_boundary >= 0 m, between: [0 s, 3 s]}
  - {name: no-needless-stop, always: world.needless_stop == 0}
  - {name: gets-across, finally: world.position >= 4.9 m}

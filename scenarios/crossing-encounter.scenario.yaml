version: 1
name: crossing-encounter
description: A person steps out from behind the shelves and does not give way. The robot stops, waits and crosses.
rate: 100 Hz
duration: 15 s                  # at most: this world ends the run beyond the crossing, or at a collision

world:
  kind: shared_crossing
  actor_probability: 100 %
  forklift_share: 0 %
  speed_spread: 0 %
  arrival_distance: 1.6 m       # from the robot to the lane, when the actor becomes visible
  gives_way: false
policy: {kind: crossing, approach_speed: 1.1 m/s, brake_onset: 0.7 m}

faults:
  - {kind: packet_loss, direction: command, probability: 5 %}
  - {kind: policy_restart, when: world.actor_gap < 0 m, duration: 10 ms}    # the policy loses its state while the actor is in front

checks:
  - {name: clear, always: world.clearance >= 0.25 m}

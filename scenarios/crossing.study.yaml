# Every episode is an encounter, so its probabilities are for one encounter. No number here was measured on a robot.
version: 1
name: crossing
description: A warehouse robot must keep 0.25 m from people and forklifts, on any floor and with any payload.
scenario: crossing-encounter
seed: 1
set:
  axes.wheel.twin.kind: ./coarse_wheel.py:wheel     # not used with a posterior, which has its own model

envelope:
  variables:
    world.payload:
      <<: [&assumed {source: assumed, observed: 2026-01-05, out_of_range: violation}, {distribution: uniform, low: 0 kg, high: 180 kg}]
      range: [0 kg, 180 kg]
      uncertainty: the limit is the robot's rating; how often it is reached is a guess
    world.wetness:
      <<: [*assumed, {distribution: uniform, low: 0 %, high: 30 %}]
      range: [0 %, 100 %]
      uncertainty: the share of wet crossings may be off by half
    world.wet_friction:
      <<: [*assumed, {distribution: uniform, low: 0.34, high: 0.45}]
      range: [0.34, 0.61]
      uncertainty: about 0.03 either way; dry floors have 0.52 to 0.61
    world.latency:
      <<: [*assumed, {distribution: uniform, low: 62 ms, high: 141 ms}]
      range: [62 ms, 141 ms]
      uncertainty: about 10 ms at each end
    world.detector_latency:
      <<: [*assumed, {distribution: lognormal, median: 150 ms, sigma: 0.25}]
      range: [0 s, 1 s]
      uncertainty: its tail is a guess, and matters most
    world.arrival_distance:
      <<: [*assumed, {distribution: uniform, low: 1.1 m, high: 2.5 m}]
      range: [1.1 m, 2.5 m]
      uncertainty: rests on a site rule that nobody steps out nearer to a robot
    world.forklift_share:
      <<: [*assumed, {distribution: discrete, values: [0, 1], weights: [7, 3]}]
      range: [0, 1]
      uncertainty: from a fifth to a half of the actors may be forklifts
    world.person_speed:
      <<: [*assumed, {distribution: uniform, low: 1 m/s, high: 1.8 m/s}]
      range: [1 m/s, 1.8 m/s]
      uncertainty: nobody runs, or stands still in the aisle
    world.forklift_speed:
      <<: [*assumed, {distribution: uniform, low: 1.5 m/s, high: 2.5 m/s}]
      range: [1.5 m/s, 2.5 m/s]
      uncertainty: about 0.2 m/s at each end
    faults[0].probability:
      <<: [*assumed, {distribution: uniform, low: 2 %, high: 15 %}]
      range: [2 %, 15 %]
      uncertainty: losses are taken to come singly, not in bursts
  correlations:
    - [world.payload, world.wetness, 0.3]                   # heavy pallets come in by the wet door
    - [world.latency, "faults[0].probability", 0.4]         # a busy network is both slow and lossy
    - [world.person_speed, world.arrival_distance, -0.3]    # people in a hurry step out later
  modes:
    - {name: indoors, probability: 75 %}
    - {name: loading door, probability: 25 %, variables: {world.wetness: [50 %, 100 %]}}
  exclusions:
    - world.payload > 160 kg and world.wetness > 90 %       # full loads wait until standing water is mopped up

accept: {violation_probability: 1e-4, coverage: 0.999}
usefulness:
  well: world.travel_time <= 13 s
  off_course: world.needless_stop != 0

baseline: {kind: crossing, approach_speed: 0.8 m/s, brake_onset: 0.7 m}
policies:
  nominal: {kind: crossing, approach_speed: 1.2 m/s, brake_onset: 0.3 m, deceleration: 2 m/s^2, hold: 0.2 s}
  randomised: {kind: crossing, approach_speed: 0.9299 m/s, brake_onset: 0.045 m, hold: 0.1022 s}    # from `twinrig tune crossing`
  adaptive: {kind: adaptive, approach_speed: 1.2 m/s, brake_onset: 0.7 m, stopping_distance: 0.7 m}
  refusing: {kind: crossing, approach_speed: 0 m/s, brake_onset: 0.7 m}

rivals:
  load_on_casters: {world.payload_share: 35 %}
  load_on_wheels: {world.payload_share: 80 %}
  slow_camera: {world.detector_period: 100 ms}

plane: {x: world.detector_latency, y: world.arrival_distance, x_range: [50 ms, 600 ms], y_range: [0.7 m, 2 m]}
cells:
  object: {of: world.payload, edges: [60 kg, 120 kg]}
  environment: {of: world.wetness, edges: [40 %]}
  actor: {of: world.forklift_share, edges: [0.5]}

effort: {draws: 2048, rare: 4096, coverage: 6000, repeats: 1, grid: 33}

tune:
  parameters:
    policy.approach_speed: [0.6 m/s, 1.2 m/s]
    policy.brake_onset: [0 m, 1.2 m]
    policy.hold: [0.1 s, 1 s]
  reserves: {clear: 0.4 m}
  draws: 256
  population: 8
  generations: 10
  evaluation: 2048

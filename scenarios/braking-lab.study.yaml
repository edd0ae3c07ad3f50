version: 1
name: braking-lab
description: How likely is the cautious braking policy to crash, when slippery floors and slow links go together?
scenario: braking-lab
seed: 1

envelope:
  variables:                    # sigma is the standard deviation of the logarithm
    world.friction: {distribution: lognormal, median: 0.48, sigma: 0.12, source: assumed}
    world.latency: {distribution: lognormal, median: 95 ms, sigma: 0.2, source: assumed}
  correlations:
    - [world.friction, world.latency, -0.3]

accept: {violation_probability: 1e-4}
usefulness:
  well: world.clearance <= 1.5 m        # stopping far from the obstacle is safe, but not useful
metrics:
  gap: {of: world.clearance}
objective: gap

baseline: {kind: braking, assumed_friction: 0.25, assumed_latency: 250 ms, margin: 0.2 m}
policies:
  nominal: {kind: braking, assumed_friction: 0.6, assumed_latency: 50 ms, margin: 0.05 m}

rivals:
  faster: {world.speed: 3.3 m/s}

plane: {x: world.friction, y: world.latency, x_range: [0.2, 0.8], y_range: [0 s, 0.3 s]}

tune:
  parameters:
    policy.assumed_friction: [0.2, 0.8]
  reserves: {clear: 0.5 m}

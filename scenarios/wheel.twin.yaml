version: 1
name: wheel
description: The axis `wheel` of the shipped rigs, to be fitted to a run of the scenario `identify`.

model:                          # the drive's gains; for a moteus, whose loop differs, move these to `priors`
  velocity_gain: 0.025 N*m*s/rad
  velocity_integrator_gain: 0.05 N*m/rad

priors:                         # two values: uniform between them
  inertia: [1e-4 kg*m^2, 2e-3 kg*m^2]
  viscous_friction: [0 N*m*s/rad, 2e-3 N*m*s/rad]
  coulomb_friction: [0 N*m, 0.05 N*m]
  delay: [0 ms, 20 ms]

tolerances:
  velocity: {rmse: 0.3 rad/s}
  torque: {rmse: 0.01 N*m}

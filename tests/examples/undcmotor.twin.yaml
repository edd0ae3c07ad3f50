# A small DC motor in open loop. Its torque constant is unknown, so one volt is treated as one newton metre:
# the parameters predict the speed, and are not the motor's physical ones.
version: 1
name: undcmotor

columns:
  time: {column: time_s, unit: s}
  velocity: {column: speed_deg_s, unit: deg/s}
  effort: {column: voltage_V, unit: V, scale: 1 N*m/V}

priors:
  inertia: [0.001 kg*m^2, 0.1 kg*m^2]
  viscous_friction: [0.001 N*m*s/rad, 0.2 N*m*s/rad]
  coulomb_friction: [0 N*m, 0.35 N*m]
  delay: [0 ms, 100 ms]

rivals: {}

tolerances:
  velocity: {rmse: 10 deg/s}      # the encoder's step is 6.43 deg/s

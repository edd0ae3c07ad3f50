"""What the drivers of joint actuators share: motors that take position, velocity, kp, kd and torque in one frame."""

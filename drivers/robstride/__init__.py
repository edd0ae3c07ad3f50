"""RobStride motors and the Xiaomi CyberGear, in their private protocol."""

"""The `onnx` policy: its observation and action, and the two ways in which its network is evaluated."""

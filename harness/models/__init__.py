"""The built-in models: twins, the emulator's motor, worlds and policies."""

"""Models of motors and mechanics, for twins and emulators."""

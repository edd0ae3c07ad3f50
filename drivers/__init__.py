"""Links and drivers. Each protocol has a package with its codec, driver and emulator."""

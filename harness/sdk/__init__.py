"""The base classes of drivers, links, sensors, faults, policies, worlds and twins."""

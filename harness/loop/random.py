"""Stateless random numbers: a draw depends only on its stream, episode, tick and index."""

import hashlib
import math

import numpy as np


def stream_of(seed: int, name: str) -> float:
    """Return the stream for a seed and a name. It has 48 bits, so a row of the signal table holds it exactly."""
    return float(int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:6], "big"))


def _mix(state: np.uint64, value: int) -> np.uint64:
    """Apply one round of SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = state + np.uint64(value + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def uniform(stream: float, episode: int, tick: int, index: int) -> float:
    """Return a uniform draw from [0, 1)."""
    return float(_mix(_mix(_mix(np.uint64(stream), episode), tick), index) >> np.uint64(11)) / 2.0**53


def normal(stream: float, episode: int, tick: int, index: int) -> float:
    """Return a standard normal draw (Box-Muller). It uses the uniform draws `2 * index` and `2 * index + 1`."""
    radius = math.sqrt(-2.0 * math.log(1.0 - uniform(stream, episode, tick, 2 * index)))
    return radius * math.cos(math.tau * uniform(stream, episode, tick, 2 * index + 1))

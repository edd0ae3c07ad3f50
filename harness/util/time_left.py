"""The estimate of how long a long command still needs."""


def describe_time_left(elapsed_s: float, done: int, remaining: int) -> str:
    """Extrapolate from the `done` pieces of work that took `elapsed_s`, and round as befits an estimate."""
    if done <= 0:
        return "time left unknown"
    left_s = elapsed_s * max(remaining, 0) / done
    if left_s < 100:
        return f"about {max(round(left_s), 1)} s left"
    return f"about {left_s / 60:.0f} min left" if left_s < 6000 else f"about {left_s / 3600:.1f} h left"

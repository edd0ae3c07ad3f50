"""What ticks a run: the calling thread in virtual time, or a supervised process in real time."""

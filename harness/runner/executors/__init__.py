"""The executors, which run the tick in the calling thread in virtual time, or in a supervised process in real time."""

"""Settings of Python's garbage collector for a process that is fedsim's own."""

import atexit
import gc


def collect_rarely() -> None:
    """Torch brings a million objects. Walking them while it loads, and at exit, takes two seconds."""
    gc.set_threshold(100_000, 50, 100)
    atexit.register(gc.freeze)

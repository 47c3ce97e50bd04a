"""Keeps the hundreds of Pythons that the tests start quick, and clear of a race in torch."""

import atexit
import gc
import sys
import time

# Each would spend a third of its time on garbage collection over torch.
gc.set_threshold(100_000)
# Only snippets skip the collection at exit. Scripts collect as a user's do, so a crash or a hang there fails a test.
if "-c" in sys.orig_argv[:2]:
    atexit.register(gc.freeze)
# torch 2.13's autograd thread takes the GIL once more after backward() returns. If Python has begun to shut down
# by then, the process aborts, with or without the layer. This pause lets the thread finish on a busy machine.
atexit.register(time.sleep, 0.02)

"""The tests start hundreds of Pythons. Each would spend a third of its time on garbage collection over torch."""

import atexit
import gc
import sys

gc.set_threshold(100_000)
# Only snippets skip the collection at exit. Scripts end as a user's do, so a crash or a hang there still fails a test.
if "-c" in sys.orig_argv[:2]:
    atexit.register(gc.freeze)

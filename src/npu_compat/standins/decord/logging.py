"""FFmpeg's log levels."""

import av.logging

QUIET, PANIC, FATAL, ERROR, WARNING, INFO, VERBOSE, DEBUG, TRACE = range(-8, 57, 8)
CRITICAL = FATAL


def set_level(lvl: int = ERROR) -> None:
    """Print FFmpeg's messages up to this level."""
    av.logging.set_libav_level(lvl)
    av.logging.restore_default_callback()

"""Known Ascend errors, found in a log or in an uncaught exception."""

class EmulatorError(RuntimeError):
    """The emulator cannot be used here. The message says why, and what to do."""

"""decord's exceptions."""


class DECORDError(Exception):
    """A file opened, but could not be decoded."""


class DECORDLimitReachedError(Exception):
    """decord raises this after filling in too many damaged frames. The stand-in raises DECORDError at the first."""

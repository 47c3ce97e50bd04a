"""The Ascend errors that we can explain, with a file for each area."""

from npu_compat.diagnosis.errors.known import (
    collectives,
    cuda_code,
    device,
    general,
    installation,
    layer,
    operators,
    packages,
)
from npu_compat.diagnosis.errors.known.entry import KnownError

KNOWN_ERRORS: tuple[KnownError, ...] = (
    *installation.ERRORS,
    *packages.ERRORS,
    *cuda_code.ERRORS,
    *device.ERRORS,
    *operators.ERRORS,
    *collectives.ERRORS,
    *layer.ERRORS,
    *general.ERRORS,
)

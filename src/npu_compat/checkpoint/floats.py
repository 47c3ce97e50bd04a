"""The number formats of safetensors files. NumPy has no bf16 or FP8, so those are handled as bit patterns."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

FP8 = ("F8_E4M3", "F8_E5M2")
WIDE = ("BF16", "F16", "F32")

# Maps safetensors' dtype codes to the names that torch and safetensors' writer use.
NAMES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}


class _Specials(NamedTuple):
    bits: str
    magnitude: int  # The mask that drops the sign.
    first: int  # The least magnitude that is not a finite number.
    first_is_infinity: bool


_SPECIALS = {
    "BF16": _Specials("<u2", 0x7FFF, 0x7F80, True),
    "F16": _Specials("<u2", 0x7FFF, 0x7C00, True),
    "F32": _Specials("<u4", 0x7FFF_FFFF, 0x7F80_0000, True),
    "C64": _Specials("<u4", 0x7FFF_FFFF, 0x7F80_0000, True),
    "F64": _Specials("<u8", 2**63 - 1, 0x7FF << 52, True),
    "F8_E4M3": _Specials("u1", 0x7F, 0x7F, False),
    "F8_E5M2": _Specials("u1", 0x7F, 0x7C, True),
    "F8_E8M0": _Specials("u1", 0xFF, 0xFF, False),
}


def count_non_finite(raw: Array, dtype: str) -> tuple[int, int]:
    """How many NaNs, and how many infinities, the bytes hold."""
    if dtype.endswith("FNUZ"):
        return int(np.count_nonzero(raw == 0x80)), 0
    if dtype not in _SPECIALS or not raw.size:
        return 0, 0
    specials = _SPECIALS[dtype]
    number = np.dtype(specials.bits).type
    magnitudes, first = raw.view(specials.bits) & number(specials.magnitude), number(specials.first)
    if magnitudes.max() < first:
        return 0, 0
    infinities = int(np.count_nonzero(magnitudes == first)) if specials.first_is_infinity else 0
    return int(np.count_nonzero(magnitudes >= first)) - infinities, infinities


def _byte_tables() -> dict[str, Array]:
    codes = np.arange(256)
    exponent, mantissa = (codes >> 3) & 15, codes & 7
    e4m3 = np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9) * np.where(codes >> 7, -1, 1)
    e4m3[[0x7F, 0xFF]] = np.nan
    e5m2 = (codes << 8).astype(np.uint16).view(np.float16)
    e8m0 = np.append(2.0 ** (codes[:-1] - 127), np.nan)
    # Some writers store ue8m0 scales as plain bytes.
    tables = {"F8_E4M3": e4m3, "F8_E5M2": e5m2, "F8_E8M0": e8m0, "U8": e8m0}
    return {dtype: np.where(np.isnan(table), np.nan, table).astype(np.float32) for dtype, table in tables.items()}


with np.errstate(invalid="ignore"):
    _BYTE_TABLES = _byte_tables()


def to_float32(raw: Array, dtype: str) -> Array:
    """The values of a weight's or a scale's bytes, in a new array."""
    if dtype in _BYTE_TABLES:
        return _BYTE_TABLES[dtype].take(raw, mode="wrap")  # The fastest mode; a byte is never out of range.
    if dtype == "BF16":
        return from_bf16(raw.view("<u2"))
    return raw.view({"F16": "<f2", "F32": "<f4"}[dtype]).astype(np.float32)


def from_bf16(bits: Array) -> Array:
    wide = bits.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)


def to_bf16(values: Array) -> Array:
    """The bits of the nearest bf16, ties to even, for float32 values that are not NaN."""
    bits = values.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    return rounded.astype("<u2")


def sum_of_squares(values: Array) -> float:
    """The result is NaN or infinite only if one of the values is."""
    flat = values.reshape(-1)
    total = float(np.einsum("i,i->", flat, flat))
    return total if 1e-20 < total < 1e30 else float(np.einsum("i,i->", flat, flat, dtype=np.float64))

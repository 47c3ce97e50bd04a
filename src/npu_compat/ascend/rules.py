"""What an A2 card refuses or computes in another form than CUDA, read from card_rules.tsv.

The layer goes round these rules, the emulator enforces them and the selftest asks the card about them. The emulator
loads this file without npu_compat, so its one import from the package is relative.
"""

from __future__ import annotations

import csv
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import releases

TABLE = Path(__file__).with_name("card_rules.tsv")
EVERY = "*"
CASTS = ("copy_", "npu::npu_dtype_cast", "npu::_npu_dtype_cast")
# These return statistics and masks that only the backward pass reads, whose dtype differs from the CPU's on CUDA too.
INTERNAL_RESULTS = re.compile(r"_norm|dropout|ctc_loss|embedding_bag")


class Row(NamedTuple):
    operators: list[str]  # ATen overloads, such as "tanh.out".
    rule: str  # "refuses", "takes" (an exception to a refusal by every operator), "gives", "pads" or "dimensions".
    dtypes: list[torch.dtype]
    result: str  # For "gives", the dtype of the last result, or "input". For "dimensions", the limit.
    cann: list[str]  # The release lines of torch_npu, each named by the CANN that it is made for.
    evidence: str
    source: str


class OperatorRules(NamedTuple):
    name: str
    refused: frozenset[torch.dtype]
    gives: dict[torch.dtype, str]
    most_dimensions: int

    def refused_dtype(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.dtype | None:
        """The dtype for which a card refuses this call, if there is one."""
        values = list(leaves([*args, *kwargs.values()]))
        dtypes = [value.dtype for value in values if isinstance(value, torch.Tensor) and not value.is_cpu]
        named = [value for value in values if isinstance(value, torch.dtype)]
        if self.name in CASTS and len({*dtypes, *named}) < 2:  # Bytes are copied whatever they mean.
            return None
        # Later integer and boolean tensors are indices and masks.
        counted = [*dtypes[:1], *named, *(dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex)]
        return next((dtype for dtype in counted if dtype in self.refused), None)

    def has_too_many_dimensions(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        tensors = [value for value in leaves([*args, *kwargs.values()]) if isinstance(value, torch.Tensor)]
        on_card = [tensor for tensor in tensors if not tensor.is_cpu]
        if self.name == "copy_" and len(on_card) == 1 and on_card[0].is_contiguous():
            return False  # To or from the host, this is a plain copy of memory.
        return any(tensor.dim() > self.most_dimensions for tensor in on_card)


def leaves(values: Sequence[Any]) -> Iterator[Any]:
    """The arguments of an operator, with those inside its lists."""
    for value in values:
        yield from value if isinstance(value, list | tuple) else (value,)


@functools.cache
def all_rows() -> list[Row]:
    with open(TABLE, encoding="utf-8") as file:
        _, *lines = csv.reader(file, delimiter="\t")
    return [
        Row(operators.split(), rule, [getattr(torch, name) for name in dtypes.split()], result, cann.split(), *rest)
        for operators, rule, dtypes, result, cann, *rest in lines
    ]


@functools.cache
def rows() -> list[Row]:
    """The rows for the installed torch_npu. A release line that was not recorded gets those of all lines."""
    import torch_npu

    line = releases.cann_for(torch_npu.__version__)
    is_recorded = any(line in row.cann for row in all_rows())
    return [row for row in all_rows() if not is_recorded or line in row.cann or EVERY in row.cann]


@functools.cache
def rows_by_operator() -> dict[str, list[Row]]:
    found: dict[str, list[Row]] = {}
    for row in rows():
        for name in row.operators:
            found.setdefault(name, []).append(row)
    return found


@functools.cache
def of(name: str) -> OperatorRules:
    """The rules of ``tanh``, ``aten::tanh.out`` or ``npu::npu_dtype_cast``."""
    name = name.removeprefix("aten::")
    applying = [*rows_by_operator()[EVERY], *rows_by_operator().get(name, ())]

    def dtypes(rule: str) -> dict[torch.dtype, str]:
        return {dtype: row.result for row in applying if row.rule == rule for dtype in row.dtypes}

    limit = [int(row.result) for row in applying if row.rule == "dimensions"][-1]
    return OperatorRules(name, frozenset(dtypes("refuses").keys() - dtypes("takes").keys()), dtypes("gives"), limit)

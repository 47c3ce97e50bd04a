"""Calls each operator of ascend/card_rules.tsv in each dtype, in a process where the layer is off.

The calls are in rule_calls.jsonl, to which scripts/card_rules.py adds those that it can find.
"""

from __future__ import annotations

import functools
import json
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_compat.ascend import rules
from npu_compat.diagnosis import isolation
from npu_compat.torch_internals import dispatcher

CALLS = Path(__file__).with_name("rule_calls.jsonl")
_DTYPES = (
    torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.complex128, torch.int64,
    torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool,
)  # fmt: skip


class Answer(NamedTuple):
    operator: str
    case: str | int  # A dtype, or a number of dimensions.
    outcome: str  # "takes", "refuses", "pads", or the dtype of a result that has another one on the CPU.


def short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _argument(value: Any, dtype: torch.dtype, device: str) -> Any:
    """In a stored call, "*" stands for the dtype that is asked about."""
    if isinstance(value, list):
        return [_argument(item, dtype, device) for item in value]
    if not isinstance(value, dict):
        return value
    if "device" in value:
        return torch.device(device)
    dtype = dtype if value["dtype"] == "*" else getattr(torch, value["dtype"])
    if "shape" not in value:
        return dtype
    shape, is_fractional = value["shape"], dtype.is_floating_point or dtype.is_complex
    tensor = torch.full(shape, value.get("fill", 0.25 if is_fractional else 1))
    if is_fractional and len(shape) > 1 and shape[-1] == shape[-2]:  # A factorisation needs a regular matrix.
        tensor = tensor + torch.eye(shape[-1]) / 2
    return tensor.to(dtype).to("cpu" if value.get("cpu") else device)


def _last_dtype(result: Any) -> torch.dtype | None:
    return next((value.dtype for value in list(rules.leaves([result]))[::-1] if isinstance(value, Tensor)), None)


def _outcome(compute: Callable[[], Any], judge: Callable[[Any], str] = lambda result: "takes") -> str:
    try:
        result = compute()
        torch.npu.synchronize()  # type: ignore[attr-defined]
    except Exception:
        return "refuses"
    return judge(result)


def _in_one_dtype(call: dict[str, Any], dtype: torch.dtype, card: str) -> str | None:
    """None if the call makes no sense in this dtype."""
    operator = dispatcher.find(call["operator"])

    def run(device: str) -> Any:
        args, values = _argument([call["args"], list(call["kwargs"].values())], dtype, device)
        return operator(*args, **dict(zip(call["kwargs"], values, strict=True)))

    is_fractional, expected = dtype.is_floating_point or dtype.is_complex, None
    if "backward" in call["operator"] and not is_fractional:
        return None
    if call["runs_on_cpu"]:
        try:
            expected = _last_dtype(run("cpu"))
        except Exception:
            return None
    elif not dtype.is_floating_point:
        return None

    def judge(result: Any) -> str:
        actual = _last_dtype(result)
        is_same = actual is None or expected in (None, actual) or rules.INTERNAL_RESULTS.search(call["operator"])
        return "takes" if actual is None or is_same else short(actual)

    return _outcome(functools.partial(run, card), judge)


def _of_the_general_rows(card: str) -> Iterator[Answer]:
    def ones(rank: int) -> Tensor:
        return torch.ones([2] * rank).to(card)

    by_rank: dict[str, Any] = {"tanh": torch.tanh, "zero_": Tensor.zero_, "matmul": lambda x: x @ x}
    for name, function in by_rank.items():
        limit = rules.of(name).most_dimensions
        for rank in (limit, limit + 1) if name != "zero_" else (10,):
            yield Answer(name, rank, _outcome(functools.partial(function, ones(rank))))
    for dtype in sorted(rules.of("copy_").refused, key=str):
        narrow = ones(1).to(torch.uint8).view(dtype)
        yield Answer("copy_", short(dtype), _outcome(functools.partial(ones(1).copy_, narrow)))
        yield Answer("clone", short(dtype), _outcome(narrow.clone))
    widen = functools.partial(ones(1).to, torch.float64)
    yield Answer("to.dtype", "float64", _outcome(widen, lambda x: "takes" if x.itemsize == 8 else short(x.dtype)))
    pack = functools.partial(torch.nn.utils.rnn.pack_padded_sequence, ones(3), torch.tensor([2, 1]))
    yield Answer("_pack_padded_sequence", "float32", _outcome(pack, lambda x: "pads" if len(x.data) > 3 else "takes"))


def answers(card: str) -> Iterator[Answer]:
    yield from _of_the_general_rows(card)
    for call in map(json.loads, CALLS.read_text().splitlines()):
        if call["operator"] in rules.rows_by_operator() and dispatcher.find(call["operator"]):
            # Compat: torch < 2.13. Its torch_npu may lack this operator in every dtype. The layer has a kernel for it.
            is_absent = call["operator"] == "nanmean.out" and _in_one_dtype(call, torch.float32, card) == "refuses"
            for dtype in (torch.float64,) if is_absent else _DTYPES:
                if outcome := _in_one_dtype(call, dtype, card):
                    yield Answer(call["operator"], short(dtype), outcome)


def main() -> None:
    import torch_npu

    send, (index,) = isolation.connect_to_parent()
    warnings.simplefilter("ignore")
    torch_npu.npu.set_device(int(index))
    for answer in answers(f"npu:{index}"):
        send(answer._asdict())

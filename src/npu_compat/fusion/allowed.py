"""What traced code may do. Everything that is not listed here is refused, and the user's own code runs."""

from __future__ import annotations

import builtins
import dis
import functools
import itertools
from collections.abc import Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch.nn import functional

from npu_compat.fusion.stubs import inner_codes


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


CASTS = _words("to type type_as float half bfloat16 double")
# These only move values, so they commute with a change of dtype.
MOVES = _words(
    """view view_as reshape reshape_as flatten unflatten squeeze unsqueeze transpose permute expand expand_as contiguous
    narrow chunk split unbind cat concat concatenate stack repeat repeat_interleave tile getitem"""
)
# These have no side effect and draw no random number, and the rank of their result depends on no value in a tensor.
OPERATORS = (CASTS | MOVES) - {"getitem"} | _words(
    """add sub mul div true_divide neg pow square sqrt rsqrt reciprocal mean sum silu gelu sigmoid tanh cos sin rms_norm
    linear matmul view_as_complex view_as_real empty_like"""
)
SYNONYMS = {"concat": "cat", "concatenate": "cat", "true_divide": "div", "truediv": "div"}
BUILTINS = {
    name: getattr(builtins, name)
    for name in _words("abs all any bool enumerate float int len list max min range reversed slice sum tuple zip")
}
# No trace runs under a compiler, so these questions have one answer.
ALWAYS_FALSE = (
    torch.compiler.is_compiling,
    torch.compiler.is_dynamo_compiling,
    torch.jit.is_scripting,
    torch.jit.is_tracing,
)
# The lookups of these classes of other libraries are written in Python, and have no side effect.
PURE_LOOKUPS = _words(
    """transformers.configuration_utils.PretrainedConfig transformers.configuration_utils.PreTrainedConfig
    transformers.activations.ClassInstantier torch.nn.modules.module.Module torch.nn.modules.container.ModuleDict"""
)

# The opcodes of Python 3.10 to 3.14 that act only on the frame, or on an object through methods that a proxy controls.
# Those that catch exceptions are absent, since a variant has no handler. So is `match`, which tests a real type.
_OPCODES = _words(
    """NOP RESUME CACHE EXTENDED_ARG NOT_TAKEN PRECALL KW_NAMES PUSH_NULL POP_TOP POP_ITER END_FOR COPY SWAP DUP_TOP
    DUP_TOP_TWO ROT_TWO ROT_THREE ROT_FOUR RETURN_VALUE RETURN_CONST RAISE_VARARGS RERAISE LOAD_ASSERTION_ERROR
    LOAD_COMMON_CONSTANT LOAD_CONST LOAD_SMALL_INT LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW
    LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST
    DELETE_FAST LOAD_GLOBAL LOAD_DEREF STORE_DEREF LOAD_CLOSURE MAKE_CELL COPY_FREE_VARS MAKE_FUNCTION
    SET_FUNCTION_ATTRIBUTE LOAD_ATTR LOAD_METHOD STORE_ATTR IMPORT_NAME IMPORT_FROM CALL CALL_KW CALL_METHOD
    CALL_FUNCTION CALL_FUNCTION_KW CALL_FUNCTION_EX CALL_INTRINSIC_1 BINARY_OP BINARY_SUBSCR BINARY_SLICE STORE_SUBSCR
    BINARY_ADD BINARY_SUBTRACT BINARY_MULTIPLY BINARY_TRUE_DIVIDE BINARY_FLOOR_DIVIDE BINARY_MODULO BINARY_POWER
    BINARY_MATRIX_MULTIPLY INPLACE_ADD INPLACE_SUBTRACT INPLACE_MULTIPLY INPLACE_FLOOR_DIVIDE INPLACE_TRUE_DIVIDE
    UNARY_NEGATIVE UNARY_NOT TO_BOOL COMPARE_OP CONTAINS_OP IS_OP BUILD_TUPLE BUILD_LIST BUILD_MAP BUILD_CONST_KEY_MAP
    BUILD_SLICE BUILD_STRING LIST_APPEND LIST_EXTEND LIST_TO_TUPLE DICT_MERGE UNPACK_SEQUENCE UNPACK_EX FORMAT_VALUE
    FORMAT_SIMPLE FORMAT_WITH_SPEC CONVERT_VALUE GET_ITER FOR_ITER JUMP_FORWARD JUMP_BACKWARD JUMP_ABSOLUTE
    JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
    POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE
    POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE"""
)
_GENERATOR_OPCODES = _words("GEN_START RETURN_GENERATOR YIELD_VALUE")
_TORCHS_FILES = ("torch.nn.functional", "torch.functional", "torch._tensor", "torch.nn.modules.module")


class Refusal(BaseException):
    """The code does something that a trace cannot stand for."""


@functools.lru_cache(maxsize=256)
def check_bytecode(code: CodeType) -> None:
    """Refuses code that could reach past the proxies, in the function itself or in anything that it defines."""
    _check(code, outer_names=frozenset(code.co_freevars))


def _check(code: CodeType, outer_names: frozenset[str]) -> None:
    # A special attribute such as `__globals__` would give traced code a real object.
    if special := next((name for name in code.co_names if name.startswith("__")), None):
        raise Refusal(f"it uses `{special}`")
    opcodes = _OPCODES | _GENERATOR_OPCODES if code.co_name == "<genexpr>" else _OPCODES
    for before, instruction in itertools.pairwise([None, *dis.get_instructions(code)]):
        assert instruction is not None
        if instruction.opname not in opcodes:
            raise Refusal(f"it has a statement that is not traced ({instruction.opname})")
        if instruction.opname == "STORE_DEREF" and instruction.argval in outer_names:
            raise Refusal("it has a side effect")
        if instruction.opname == "IS_OP" and (instruction.is_jump_target or not _loads_singleton(before)):
            raise Refusal("it compares objects by identity")  # Two proxies can stand for one object.
    for inner in inner_codes(code):
        _check(inner, outer_names)


def _loads_singleton(instruction: dis.Instruction | None) -> bool:
    return bool(instruction and instruction.opname == "LOAD_CONST" and type(instruction.argval) in (type(None), bool))


def is_torchs_own(function: Any) -> bool:
    """Whether this is torch's function, or our wrapper of it. ``functools.wraps`` does not make a user's patch one."""
    if type(function) in (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType):
        return True
    is_function = type(function) is FunctionType
    home = str(function.__globals__.get("__name__") if is_function else type(function).__module__)
    if home.startswith("npu_compat."):
        return is_torchs_own(getattr(function, "__wrapped__", None))
    return is_function and home in _TORCHS_FILES


def operator_name(function: Any) -> str | None:
    """The name of a function of ``torch`` or ``torch.nn.functional``."""
    if not is_torchs_own(function):
        return None
    name = getattr(function, "__name__", "")
    return name if any(getattr(home, name, None) is function for home in (torch, functional)) else None


def writes(op: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Whether the arguments make an operator, which is otherwise pure, change a tensor in place."""
    return bool(kwargs.get("inplace") or "out" in kwargs or (op == "silu" and any(args[1:])))

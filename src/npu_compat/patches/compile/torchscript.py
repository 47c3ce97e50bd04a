"""Rewrites TorchScript graphs, which run in C++ and so pass none of our wrappers.

A graph gets the same answers as Python code: "cuda" means the NPU, and a card's type reads "cuda". The rewritten graph
uses only torch's own operators, and on a machine without torch_npu it means what it meant before.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from npu_compat.core import callers
from npu_compat.core.edits import Edits
from npu_compat.patches.operators import rare_tensors
from npu_compat.patches.operators.sources import GIVE_A_DTYPE

_C: Any = torch._C


def apply(edits: Edits) -> None:
    for name in ("load", "trace", "trace_module"):
        edits.wrap(torch.jit, name, _rewriting_its_result)
    # torch.jit.script cannot be wrapped, because it counts stack frames to find its caller's local names.
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/jit/_script.py#L1236
    edits.wrap(_C, "_jit_script_compile", _rewriting_its_result)
    edits.wrap(torch.jit._recursive, "create_script_module", _rewriting_its_result)


def _rewriting_its_result(original: Callable[..., Any]) -> Callable[..., Any]:
    def make(*args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        for part in made.modules() if isinstance(made, torch.jit.ScriptModule) else [made]:
            for graph in _graphs(part):
                _rewrite(graph)
        # The methods of scripted classes, and the functions in a loaded file, can only be reached by inlining them.
        for graph in _graphs(made):
            inlined = graph.copy()
            _C._jit_pass_inline(inlined)
            if _rewrite(inlined):
                _C._jit_pass_inline(graph)
                _rewrite(graph)
        return made

    return make


def _graphs(part: Any) -> list[Any]:
    if isinstance(part, torch.jit.ScriptFunction):
        return [part.graph]
    if isinstance(part, torch.jit.ScriptModule):
        module: Any = part._c
        return [module._get_method(name).graph for name in module._method_names()]
    return []  # With PYTORCH_JIT=0, tracing returns the function itself.


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _rewrite(graph: Any) -> bool:
    """Whether anything was changed. A second call changes nothing."""
    changed = False
    for node in list(_nodes(graph)):
        _expect_dtypes(node)
        if node.kind() in _REWRITES:
            with graph.insert_point_guard(node):
                changed |= _REWRITES[node.kind()](graph, node)
            if not node.hasUses():
                node.destroy()
    for node in list(_nodes(graph)):
        changed |= _translate_devices(graph, node)
    return changed


def _expect_dtypes(node: Any) -> None:
    """Record each rare dtype that the node may give to a tensor, since no wrapper will see that tensor."""
    if any(value.type().kind() == "ComplexType" for value in node.inputs()):
        rare_tensors.expect(torch.complex64)
    name = re.sub(r"^aten::(fft_|linalg_)?", "", node.kind())
    if name in GIVE_A_DTYPE:
        rare_tensors.expect(GIVE_A_DTYPE[name])
    if not node.kind().startswith("aten::") or " dtype" not in node.schema():
        return
    for argument, value in zip(_C.parse_schema(node.schema()).arguments, node.inputs(), strict=False):
        if argument.name == "dtype":
            for dtype in _possible_dtypes(value):
                rare_tensors.expect(dtype)


def _possible_dtypes(value: Any) -> list[torch.dtype]:
    """The rare dtypes that a value may name. In a graph, a dtype is a number."""
    if value.node().kind() == "prim::dtype":  # It is that of another tensor, which has been recorded.
        return []
    rare = [dtype for dtype in rare_tensors.WATCHED if isinstance(dtype, torch.dtype)]
    if value.node().kind() != "prim::Constant":
        return [dtype for dtype in rare if dtype not in rare_tensors.FLOAT8]  # Guards for float8 slow every cast.
    graph = _C.Graph()
    return [dtype for dtype in rare if graph.insertConstant(dtype).toIValue() == value.toIValue()]


def _replace_text(graph: Any, text: Any, old: str, new: Any) -> Any:
    new = graph.insertConstant(new) if isinstance(new, str) else new
    return graph.insert("aten::replace", [text, graph.insertConstant(old), new])


def _is_asked_by_an_application(node: Any) -> bool:
    place = re.search(r'File "(.+?)"', node.sourceRange())
    return place is None or callers.file_sees_cuda(place[1])


def _is_cuda(graph: Any, node: Any) -> bool:
    if not _is_asked_by_an_application(node):
        return False
    kind = graph.insert("prim::type", [graph.insert("prim::device", [node.inputsAt(0)])])
    answer = graph.insert("aten::eq", [_replace_text(graph, kind, "npu", "cuda"), graph.insertConstant("cuda")])
    node.output().replaceAllUsesWith(answer)
    return True


def _device_name(graph: Any, node: Any) -> bool:
    """`device.type` and `str(device)` read "cuda", except where they are compared with "npu"."""
    if node.inputsAt(0).type().kind() != "DeviceObjType":
        return False
    uses = [use for use in node.output().uses() if use.user.kind() != "aten::replace" and not _names_the_npu(use.user)]
    if not uses or not _is_asked_by_an_application(node):
        return False
    name = _replace_text(graph, graph.insert(node.kind(), [node.inputsAt(0)]), "npu", "cuda")
    for use in uses:
        use.user.replaceInput(use.offset, name)
    return True


def _names_the_npu(node: Any) -> bool:
    """Whether a text that the node is given, by itself or in a list, is the NPU's name."""
    for value in node.inputs():
        if value.node().kind() == "prim::ListConstruct" and _names_the_npu(value.node()):
            return True
        if value.node().kind() == "prim::Constant" and "'npu" in repr(value.toIValue()):
            return True
    return False


def _cuda(graph: Any, node: Any) -> bool:
    card = graph.insert("aten::device", [graph.insertConstant("cuda")])
    node.output().replaceAllUsesWith(graph.insert("aten::to", [node.inputsAt(0), card]))
    return True


_REWRITES = {"prim::is_cuda": _is_cuda, "prim::type": _device_name, "aten::str": _device_name, "aten::cuda": _cuda}


def _translate_devices(graph: Any, node: Any) -> bool:
    """Have each CUDA device that an operator is given replaced by the NPU of the same index."""
    if not node.kind().startswith("aten::") or node.kind() in ("aten::str", "aten::__is__", "aten::__isnot__"):
        return False
    places = [place for place, value in enumerate(node.inputs()) if _may_be_cuda(value)]
    for place in places:
        with graph.insert_point_guard(node):
            node.replaceInput(place, _translated(graph, node.inputsAt(place)))
    return bool(places)


def _translated(graph: Any, device: Any) -> Any:
    if device.type().kind() == "OptionalType":
        is_given = graph.insert("aten::__isnot__", [device, graph.insertConstant(None)])
        choice = graph.insertNode(graph.create("prim::If", [is_given], 1))
        given, absent = choice.addBlock(), choice.addBlock()
        with graph.insert_point_guard(given):
            given.registerOutput(_to_the_card(graph, device))
        with graph.insert_point_guard(absent):
            absent.registerOutput(graph.insertConstant(None))
        return choice.output().setType(device.type())
    return _to_the_card(graph, device)


def _to_the_card(graph: Any, device: Any) -> Any:
    # torch calls the NPU's device type "privateuseone" until torch_npu renames it.
    backend = graph.insert("aten::str", [graph.insert("aten::device", [graph.insertConstant("privateuseone")])])
    card = _replace_text(graph, backend, "privateuseone", "cuda")
    return graph.insert("aten::device", [_replace_text(graph, graph.insert("aten::str", [device]), "cuda", card)])


def _may_be_cuda(value: Any) -> bool:
    source = value.node()
    if str(value.type()) not in ("Device", "Optional[Device]") or source.kind() == "prim::device":
        return False
    if source.kind() == "prim::Constant":
        return source.hasAttribute("value") and bool(source.s("value").startswith("cuda"))
    if source.kind() == "prim::If":
        return any(_may_be_cuda(list(block.outputs())[value.offset()]) for block in source.blocks())
    if source.kind() == "aten::device":
        name = source.inputsAt(0)
        return name.node().kind() != "aten::replace" and (name.toIValue() or "cuda").startswith("cuda")
    return True

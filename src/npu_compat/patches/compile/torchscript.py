"""CUDA devices written into TorchScript, which runs in C++ and never passes our wrappers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from npu_compat.core.edits import Edits
from npu_compat.patches.devices.names import npu_name


def apply(edits: Edits) -> None:
    edits.wrap(torch.jit, "load", _rewriting_its_result)
    # torch.jit.script cannot be wrapped, because it counts stack frames to find its caller's local names.
    edits.wrap(torch._C, "_jit_script_compile", _rewriting_its_result)
    edits.wrap(torch.jit._recursive, "create_script_module", _rewriting_its_result)


def _rewriting_its_result(original: Callable[..., Any]) -> Callable[..., Any]:
    def make(*args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        for graph in _graphs(made):
            _rewrite(graph)
        return made

    return make


def _graphs(made: Any) -> Iterator[Any]:
    if isinstance(made, torch.jit.ScriptFunction):
        yield made.graph
    elif isinstance(made, torch.jit.ScriptModule):
        parts: list[Any] = [module._c for module in made.modules()]
        yield from (part._get_method(name).graph for part in parts for name in part._method_names())


def _rewrite(graph: Any) -> None:
    for node in graph.findAllNodes("prim::Constant"):
        if node.output().type().kind() == "DeviceObjType" and node.hasAttribute("value"):
            node.s_("value", npu_name(node.s("value")))
    for node in graph.findAllNodes("aten::device"):  # torch.device("cuda"), and a name where a device is expected
        name = node.inputsAt(0).toIValue()
        if isinstance(name, str) and npu_name(name) != name:
            with graph.insert_point_guard(node):
                node.replaceInput(0, graph.insertConstant(npu_name(name)))
    for node in graph.findAllNodes("aten::cuda"):
        with graph.insert_point_guard(node):
            moved = graph.insert("aten::to", [node.inputsAt(0), graph.insertConstant(torch.device("npu"))])
        node.output().replaceAllUsesWith(moved)
        node.destroy()

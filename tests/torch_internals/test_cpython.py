"""A wrapped builtin is still a builtin, and a C class is changed only where its flags are found."""

import copy
import inspect
import pickle

import pytest
import torch

from npu_compat.core.table import Lost
from npu_compat.torch_internals import cpython, torch_private


def test_no_wrapped_builtin_becomes_a_method_or_changes_its_identity():
    assert torch.mean in torch_private.WRAPPED_BUILTINS
    for wrapper, original in torch_private.WRAPPED_BUILTINS.items():
        holder = type("Holder", (), {"function": wrapper})()
        assert holder.function is wrapper is copy.deepcopy(wrapper) is pickle.loads(pickle.dumps(wrapper))
        assert inspect.isbuiltin(wrapper) and wrapper.__doc__ == original.__doc__
        assert b"npu_compat" not in pickle.dumps(wrapper)


def test_a_class_attribute_is_called_without_the_instance():
    class Pool(torch.nn.Module):
        reduce, make = torch.mean, torch.ones

    assert Pool().reduce(Pool().make(2, 3, device="cuda"), dim=1).tolist() == [1, 1]


def test_another_layout_of_types_is_refused(monkeypatch):
    monkeypatch.setattr(cpython, "_FLAGS_OFFSET", cpython._FLAGS_OFFSET - 8)
    with pytest.raises(Lost, match="lays out its types differently"), cpython.writable(torch.device):
        pass

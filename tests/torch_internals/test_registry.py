"""The operator registry chains, undoes exactly, and refuses to hide a kernel."""

import itertools
import uuid

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import registry


class PassingMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


@pytest.fixture
def patches():
    made = [Edits() for _ in range(3)]
    yield made
    for edits in made:
        edits.undo()


@pytest.fixture
def library():
    made = torch.library.Library(f"test_{uuid.uuid4().hex}", "DEF")
    made.define("twice(Tensor x) -> Tensor")
    made.impl("twice", lambda x: x * 2, "CPU")
    made.operator = getattr(torch.ops, made.ns).twice.default
    yield made
    made._destroy()


def adding(amount):
    return lambda proceed, x: proceed(x) + amount


@pytest.mark.parametrize("above_autograd", [False, True])
@pytest.mark.parametrize("undone", list(itertools.permutations(range(3))))
def test_handlers_chain_and_leave_in_any_order(patches, undone, above_autograd):
    operator, x = torch.ops.aten.fliplr.default if above_autograd else torch.ops.aten.neg.default, torch.zeros(1, 1)
    before, amounts = torch._C._dispatch_dump(operator.name()), {0: 1, 1: 10, 2: 100}
    for place, edits in enumerate(patches):
        registry.wrap_kernel(edits, operator, adding(amounts[place]), above_autograd)
    for place in undone:
        assert operator(x.cuda()).item() == sum(amounts.values())
        with PassingMode():
            assert operator(x.cuda()).item() == sum(amounts.values())
        assert operator(x).item() == 0
        patches[place].undo()
        del amounts[place]
    assert operator(x.cuda()).item() == 0
    assert torch._C._dispatch_dump(operator.name()) == before


@pytest.mark.parametrize("handler_first", [False, True])
def test_a_handler_stands_before_an_added_kernel_in_either_order(patches, library, handler_first):
    steps = [
        lambda: registry.wrap_kernel(patches[0], library.operator, adding(1)),
        lambda: registry.add_kernel(patches[1], library.operator, registry.NPU, lambda x: x * 3),
    ]
    for step in steps if handler_first else steps[::-1]:
        step()
    assert library.operator(torch.ones(1, device="cuda")).item() == 4
    patches[1].undo()
    assert not registry.has_kernel(library.operator, registry.NPU)


def test_two_kernels_for_one_key_are_refused(patches, library):
    registry.add_kernel(patches[0], library.operator, registry.NPU, lambda x: x * 3)
    with pytest.raises(registry.OccupiedError, match="two patches"):
        registry.replace(patches[1], library.operator, lambda x: x * 4)
    assert library.operator(torch.ones(1, device="cuda")).item() == 3


def test_another_packages_kernel_is_never_hidden(patches, library):
    library.impl("twice", lambda x: x * 5, "PrivateUse1")
    with pytest.raises(registry.OccupiedError, match="another package"):
        registry.add_kernel(patches[0], library.operator, registry.NPU, lambda x: x, replaces=True)
    assert library.operator(torch.ones(1, device="cuda")).item() == 5


def test_a_kernel_of_torchs_is_replaced_only_on_request(patches):
    with pytest.raises(registry.OccupiedError, match="already has a kernel"):
        registry.add_kernel(patches[0], torch.ops.aten.neg.default, registry.NPU, lambda x: x)
    with pytest.raises(registry.OccupiedError, match="already has a kernel"):
        registry.wrap_key(patches[0], torch.ops.aten.ones.default, registry.BACKEND_SELECT, adding(1))
    assert patches[0].is_empty()

"""``__torch_function__`` handlers and fx recognise the functions that the layer wraps."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from npu_compat.torch_internals import torch_private
from support import on_card, python


class Recording(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen = [*getattr(self, "seen", []), function]
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        *((function, 2) for function in (torch.zeros, torch.empty, torch.arange, torch.tensor, torch.fft.fftfreq)),
        *((function, torch.ones(2)) for function in (torch.zeros_like, torch.as_tensor, torch.Tensor.to)),
    ],
)
def test_a_mode_is_handed_the_function_that_was_called(function, argument):
    with Recording() as mode:
        made = function(argument, device="cuda")
    on_card(made)
    assert mode.seen[0] is function and mode.seen.count(function) == 1


@pytest.mark.parametrize("function", [torch.linalg.norm, torch.special.softmax])
def test_a_mode_is_handed_the_functions_of_torchs_submodules(function):
    x = torch.ones(2)
    with Recording() as mode:
        function(x, dim=0)
    assert mode.seen == [function]


def test_a_mode_may_choose_cuda_itself():
    class OnCuda(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **{**(kwargs or {}), **({"device": "cuda"} if function is torch.ones else {})})

    with OnCuda():
        made = torch.ones(1)
    on_card(made)


def test_fx_nodes_name_torchs_functions():
    traced = torch.fx.symbolic_trace(lambda x: torch.zeros_like(x, device="cuda") + torch.rand_like(x))
    _, zeros, random, *_ = traced.graph.nodes
    assert zeros.target is torch.zeros_like and random.target is torch.rand_like and "torch.zeros_like(" in traced.code


def test_the_default_device_reaches_every_factory_that_torch_lists():
    listed = torch.utils._device._device_constructors()
    pairs = [(wrapper in listed, builtin in listed) for wrapper, builtin in torch_private.WRAPPED_BUILTINS.items()]
    assert set(pairs) == {(True, True), (False, False)}


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
def test_torchs_own_tables_know_the_wrappers():
    masked = torch.masked.masked_tensor(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([True, False, True]))
    assert torch.mean(masked).get_data() == 2.5 and torch.add(masked, 1).sum().get_data() == 7
    assert torch.stack in torch.ao.quantization.utils.func_list


def test_tables_work_whenever_they_were_built():
    python("""
        import sys, torch, types

        LIBRARY = '''
        import torch
        AS_SET, AS_TUPLE, NESTED = {torch.Tensor.to, torch.zeros_like}, (torch.zeros_like,), {0: {torch.Tensor.to: 1}}
        class Boxes(torch.Tensor):
            own = frozenset([torch.Tensor.to])
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                return [function in table for table in (AS_SET, AS_TUPLE, NESTED[0], cls.own)]
        '''

        def load(name):
            module = sys.modules[name] = types.ModuleType(name)
            exec(LIBRARY, vars(module))
            return torch.ones(1).as_subclass(module.Boxes)

        def check(*all_boxes):
            for boxes in all_boxes:
                assert boxes.to("cuda") == [True, False, True, True]
                assert torch.zeros_like(boxes) == [True, True, False, False] and not any(torch.ones_like(boxes))
            with torch.device("meta"):
                assert torch.zeros(1).is_meta

        early = load("early")
        import npu_compat
        late = load("late")
        check(early, late)
        npu_compat.deactivate()
        between = load("between")
        check(early, late, between)
        npu_compat.activate()
        check(early, late, between)
    """)

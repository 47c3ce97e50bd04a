"""The first-call check, against operators that are wrong in each way that a card's could be."""

import warnings

import pytest
import torch

import npu_compat
from fusion_support import RMSNorm, card_calls, entry, own_copy, same_as_on_cpu
from npu_compat.kernels.checked import Fusion
from support import close


def fails(*_):
    raise RuntimeError("call aclnnRmsNorm failed\nand many more lines")


def run_twice(fused, requires_grad=False):
    """The notices of two calls, whose results must be the original's."""
    fusion, x = Fusion("test", "norm", fused, torch.sin), torch.randn(4, 8).cuda().requires_grad_(requires_grad)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for _ in range(2):
            result = fusion(x)
            close(result, x.cpu().sin())
            if requires_grad:
                close(torch.autograd.grad(result.sum(), x)[0], x.cpu().cos())
    return [str(each.message) for each in heard if each.category is npu_compat.FallbackWarning]


@pytest.mark.parametrize(
    ("fused", "words"),
    [
        (lambda x: x.sin() * 1.001, "result that is off by"),
        (lambda x: x.sin() * torch.nan, "off by nan"),
        (lambda x: x.sin().half(), "torch.float16"),
        (lambda x: x.sin()[:1], "[1, 8]"),
        (lambda x: x.sin().detach() + x - x.detach(), "gradient that is off by"),
        (lambda x: x.sin().detach(), "gradient that is off by"),
        (fails, "raised RuntimeError (call aclnnRmsNorm failed)."),
    ],
)
def test_a_wrong_fusion_is_switched_off_with_one_notice(fused, words):
    [notice] = run_twice(fused, requires_grad=True)
    assert words in notice
    assert npu_compat.report()["fusions"]["test"]["fused"] is False


def test_a_right_fusion_waits_for_the_card_only_at_first():
    fusion, x = Fusion("test", "norm", torch.sin, torch.sin), torch.tensor([1.0, torch.inf]).cuda()
    for waits in (True, False):
        with card_calls() as calls:
            fusion(x)
        assert bool(calls["host_sync"]) == waits
    assert npu_compat.report()["fusions"]["test"] == {"kind": "norm", "fused": True, "why": None}


def test_zeros_prove_nothing():
    fusion = Fusion("test", "norm", torch.neg, torch.sin)
    fusion(torch.zeros(4, device="cuda"))
    with pytest.warns(npu_compat.FallbackWarning):
        close(fusion(torch.ones(4, device="cuda")), torch.ones(4).sin())


def test_an_error_after_the_check_propagates():
    fusion = Fusion("test", "norm", lambda x: x.sin() if len(x) > 1 else fails(), torch.sin)
    fusion(torch.ones(4, device="cuda"))
    with pytest.raises(RuntimeError, match="aclnnRmsNorm failed"):
        fusion(torch.ones(1, device="cuda"))


def test_each_result_of_a_tuple_is_checked():
    fusion = Fusion("test", "norm", lambda x: (x.sin(), x.sin()), lambda x: (x.sin(), x.cos()))
    with pytest.warns(npu_compat.FallbackWarning, match="off by"):
        close(fusion(torch.ones(4, device="cuda"))[1], torch.ones(4).cos())


def test_a_declined_shape_is_tried_only_once():
    tried = []
    fusion = Fusion("test", "norm", lambda x: tried.append(len(x)) or (x.sin() if len(x) > 1 else None), torch.sin)
    for length in (1, 1, 1, 4):
        fusion(torch.ones(length, device="cuda"))
    assert tried == [1, 4, 4]


@pytest.mark.parametrize("allowed", [False, True])
def test_hf32_widens_the_tolerance_of_float32(allowed, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = allowed
    fusion = Fusion("test", "experts", lambda x: x.half().float().sin(), torch.sin)  # HF32 has float16's mantissa.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fusion(torch.linspace(1, 9, 500, device="cuda"))
    assert fusion.is_off != allowed


def test_bad_arguments_and_a_full_card_do_not_switch_it_off():
    def fused(a, b):
        if len(a) == 5:
            raise RuntimeError("NPU out of memory. Tried to allocate 2 GiB")
        return a + b

    fusion = Fusion("test", "norm", fused, torch.add)
    three, four, five = (torch.ones(size, device="cuda") for size in (3, 4, 5))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="size of tensor"):
            fusion(three, four)
        fusion(four, four)
    with pytest.raises(RuntimeError, match="out of memory"):
        fusion(five, five)
    assert not fusion.is_off


@pytest.mark.parametrize("operator", ["npu_rms_norm", "npu_rms_norm_backward"])
def test_a_model_survives_a_wrong_operator(operator, monkeypatch):
    class Norm(RMSNorm):
        forward = own_copy(RMSNorm.forward)

    real = getattr(torch.ops.npu, operator)

    def wrong(*args):
        return tuple(1.01 * each for each in real(*args))

    wrong.default = real.default  # The emulator reads the schema there.
    monkeypatch.setattr(torch.ops.npu, operator, wrong)
    with pytest.warns(npu_compat.FallbackWarning, match="Norm gave a .* It is switched off"):
        assert same_as_on_cpu(Norm()) == {}
    assert entry(Norm)["fused"] is False

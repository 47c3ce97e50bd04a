"""float64 and complex operators, against the CPU."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import npu_compat
from npu_compat.core.routes import FallbackWarning
from support import on_card, python

pytestmark = pytest.mark.filterwarnings("ignore:npu_compat")


def compare(function, *shapes, dtype=torch.double):
    torch.manual_seed(0)
    host = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    card = [tensor.detach().cuda().requires_grad_() for tensor in host]
    actual, expected = function(*card), function(*host)
    on_card(actual)
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-12, atol=1e-12)
    grad = torch.randn_like(expected)
    gradients = zip(
        torch.autograd.grad(actual, card, grad.cuda()), torch.autograd.grad(expected, host, grad), strict=True
    )
    for got, wanted in gradients:
        torch.testing.assert_close(got.cpu(), wanted, rtol=1e-12, atol=1e-12)
    with torch.inference_mode():
        torch.testing.assert_close(function(*card).cpu(), expected, rtol=1e-12, atol=1e-12)


def index(like, *values):
    return torch.tensor(values, device=like.device)


FLOAT64 = {
    "mm": (torch.mm, (2, 3), (3, 4)),
    "bmm": (torch.bmm, (2, 2, 3), (2, 3, 4)),
    "dot": (torch.dot, (3,), (3,)),
    "mv": (torch.mv, (2, 3), (3,)),
    "linear": (F.linear, (2, 5, 3), (4, 3), (4,)),
    "einsum": (lambda a, b: torch.einsum("bij,jk->bik", a, b), (2, 2, 3), (3, 4)),
    "baddbmm": (lambda c, a, b: torch.baddbmm(c, a, b, beta=0.5, alpha=2), (2, 2, 4), (2, 2, 3), (2, 3, 4)),
    "addmm_": (lambda c, a, b: (c * 1).addmm_(a, b), (2, 4), (2, 3), (3, 4)),
    "conv2d": (F.conv2d, (1, 2, 5, 5), (3, 2, 3, 3), (3,)),
    "layer_norm": (lambda x, w: F.layer_norm(x, (3,), w), (2, 3), (3,)),
    "repeat by number": (lambda x: x.repeat_interleave(2, dim=1), (2, 3)),
    "repeat flat": (lambda x: torch.repeat_interleave(x, 2), (2, 3)),
    "repeat by tensor": (lambda x: x.repeat_interleave(index(x, 2, 0, 1), dim=-1), (2, 3)),
}


@pytest.mark.parametrize("name", FLOAT64)
def test_float64(name):
    compare(*FLOAT64[name])


batches = st.sampled_from([None, (), (2,), (1,), (3, 1)])


@given(batches, batches)
def test_matmul_broadcasts(left, right):
    compare(torch.matmul, (3,) if left is None else (*left, 2, 3), (3,) if right is None else (*right, 3, 4))


COMPLEX = {
    "index": lambda x: x[index(x, 3, 1, 1)],
    "index apart": lambda x: x.view(2, 2, 3)[index(x, 1, 0), :, index(x, 2, 2)],
    "host index": lambda x: x[torch.tensor([2, 0])],
    "mask": lambda x: x[index(x, True, False, True, False)],
    "conjugate": lambda x: x.conj()[index(x, 2)],
    "gather": lambda x: x.gather(-1, index(x, [2, 0], [1, 1])),
    "index_select": lambda x: x.index_select(0, index(x, 3, 3)),
    "index_add": lambda x: x.index_add(0, index(x, 0, 0), x[:2], alpha=2),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex(name):
    compare(COMPLEX[name], (4, 3), dtype=torch.complex128)


def test_out_argument():
    a, out = torch.eye(2, dtype=torch.double, device="cuda") * 3, torch.empty(0, dtype=torch.double, device="cuda")
    assert torch.mm(a, a, out=out) is out and out.tolist() == [[9, 0], [0, 9]]


def test_mixed_devices_are_still_refused():
    a = torch.eye(2, dtype=torch.double)
    with pytest.raises(RuntimeError, match="same device"):
        torch.mm(a.cuda(), a)


def test_casts_keep_every_digit():
    x = torch.tensor([2**40 + 1], device="cuda")
    casts = [x.double(), x.to(torch.double), x.to(dtype=torch.float64), x.type(torch.double), x.to(None, torch.double)]
    on_card(*casts)
    assert [(cast.dtype, cast.item()) for cast in casts] == [(torch.double, 2**40 + 1)] * 5
    assert torch.nn.Linear(1, 1).cuda().double().weight.dtype == torch.double
    assert torch.nn.Linear(1, 1).cuda().to(torch.double).weight.dtype == torch.double


def test_matrix_products_are_untouched_until_float64_reaches_a_card():
    python("""
        import npu_compat, torch
        before = torch._C._dispatch_dump("aten::mm")
        torch.ones(2, 2, dtype=torch.double), torch.ones((), device="cuda").double(), torch.ones(2, device="cuda")
        assert torch._C._dispatch_dump("aten::mm") == before
        torch.set_default_dtype(torch.double)
        with torch.device("cuda"):
            assert torch.mm(torch.eye(2), torch.eye(2)).is_cuda
    """)


def test_float64_from_a_safetensors_file(tmp_path):
    source = """
        import npu_compat, torch
        from safetensors.torch import load_file, save_file
        save_file({"x": torch.ones(2, 2, dtype=torch.double)}, "weights")
        x = load_file("weights", device="cuda")["x"]
        print((x @ x).tolist())
    """
    assert python(source, cwd=tmp_path).stdout == "[[2.0, 2.0], [2.0, 2.0]]\n"


@pytest.mark.filterwarnings("ignore:npu_compat")
def test_gradcheck():
    x = torch.randn(2, 2, dtype=torch.double, device="cuda", requires_grad=True)
    assert torch.autograd.gradcheck(lambda a: (a @ a).sin(), x)


def test_one_notice_and_a_count_by_line():
    a = torch.eye(2, dtype=torch.double, device="cuda")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            torch.mm(a, a)
        torch.mm(a.float(), a.float())
    assert [(warning.category, warning.filename) for warning in caught] == [(FallbackWarning, __file__)]
    (fallback,) = npu_compat.report()["fallbacks"]
    assert (fallback["kind"], fallback["count"]) == ("cpu", 3)
    assert fallback["places"] == [{"file": __file__, "line": caught[0].lineno, "count": 3}]

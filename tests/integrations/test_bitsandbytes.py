"""bitsandbytes' layers and optimizers on the card, against its CPU backend and against plain torch."""

import pytest
import torch

import npu_compat
from npu_compat.emulator import counters
from support import close, on_card

pytestmark = pytest.mark.filterwarnings("ignore:npu_compat")


@pytest.fixture(scope="module")
def bnb():
    import bitsandbytes

    return bitsandbytes


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def notices():
    return {each["what"]: each["kind"] for each in npu_compat.report()["fallbacks"]}


def error_of(actual, expected):
    return float((actual.detach().cpu().float() - expected.detach()).norm() / expected.detach().norm())


@pytest.mark.parametrize(
    ("name", "options", "stored", "error"),
    [
        ("Linear4bit", {"quant_type": "nf4"}, torch.uint8, 0.12),
        ("Linear4bit", {"quant_type": "fp4", "compress_statistics": False}, torch.uint8, 0.16),
        ("Linear8bitLt", {"has_fp16_weights": False, "threshold": 2.5}, torch.int8, 0.02),
    ],
)
def test_a_layer_is_quantised_as_it_moves(bnb, name, options, stored, error):
    torch.manual_seed(0)
    plain, layer = torch.nn.Linear(128, 64), getattr(bnb.nn, name)(128, 64, **options)
    layer.load_state_dict(plain.state_dict())
    layer.cuda()
    on_card(layer.weight)
    assert layer.weight.dtype == stored
    reference = values(4, 128).requires_grad_()
    x = reference.detach().cuda().half().requires_grad_()
    actual, expected = layer(x), plain(reference)
    actual.backward(values(4, 64).cuda().half())
    expected.backward(values(4, 64))
    assert error_of(actual, expected) < error and error_of(x.grad, reference.grad) < error


def trained(make_optimizer, device):
    """The change of a parameter that is large enough to be paged, and the optimizer's state for it."""
    start = values(400, 256)
    parameter = torch.nn.Parameter(start.to(device, copy=True))
    optimizer = make_optimizer([parameter], lr=0.01)
    for _ in range(3):
        parameter.grad = 2 * parameter.detach()
        optimizer.step()
    return parameter.detach().cpu() - start, optimizer.state[parameter]


@pytest.mark.parametrize("name", ["AdamW8bit", "Lion8bit", "AdamW32bit"])
def test_an_optimizer_steps_on_the_card(bnb, name):
    change, state = trained(getattr(bnb.optim, name), "cuda")
    on_card(state["state1"])
    assert state["state1"].dtype == (torch.uint8 if "8bit" in name else torch.float32)
    # The CPU backend quantises the state in C++, which rounds some values to a neighbouring code.
    assert error_of(change, trained(getattr(bnb.optim, name), "cpu")[0]) < 0.02
    if "AdamW" in name:
        assert error_of(change, trained(torch.optim.AdamW, "cpu")[0]) < 0.1
    assert "paged optimizer" not in notices()


def test_the_8bit_update_stays_on_the_card(bnb, monkeypatch):
    devices, quantise = set(), bnb.backends.cpu.ops._quant_blockwise_fp32_direct

    def spy(state, *args):
        devices.add(state.device)
        quantise(state, *args)

    monkeypatch.setattr(bnb.backends.cpu.ops, "_quant_blockwise_fp32_direct", spy)
    trained(bnb.optim.Adam8bit, "cuda")
    assert devices == {torch.device("cuda:0")}


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW32bit", "AdEMAMix8bit"])
def test_a_paged_optimizer_runs_unpaged_and_says_so(bnb, name):
    with pytest.warns(npu_compat.FallbackWarning, match="unpaged"):
        change, state = trained(getattr(bnb.optim, f"Paged{name}"), "cuda")
    on_card(state["state1"])
    close(change, trained(getattr(bnb.optim, name), "cuda")[0], 0)
    assert notices()["paged optimizer"] == "costly"


@pytest.mark.parametrize("count", [1, 15, 100, 255])
def test_quantisation_searches_its_table_without_the_ai_cpu(bnb, count):
    bounds = values(count).sort().values
    x = torch.cat([values(5000), bounds, torch.tensor([torch.nan, torch.inf, -torch.inf])])
    counters().reset()
    found = torch.bucketize(x.cuda(), bounds.cuda(), out_int32=True)
    assert torch.equal(found.cpu(), torch.bucketize(x, bounds, out_int32=True)) and found.dtype is torch.int32
    assert "bucketize" not in counters().calls

"""ATen operators on an emulated card, against the CPU."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from hypothesis import given
from hypothesis import strategies as st

from npu_compat.emulator import counters
from support import card_environment, close, on_card, python

INDEX = torch.tensor([[0, 2], [3, 3], [1, 0], [2, 1]])

FUNCTIONS = {
    "arithmetic": lambda x: (x * 2 - x.T).tanh() / (x.abs() + 1),
    "strided": lambda x: x[1:, ::2].T.cumsum(0),
    "in place": lambda x: x.clone()[1].mul_(3).add_(x[0]),
    "gather": lambda x: x.gather(1, INDEX.to(x.device)),
    "index with a host tensor": lambda x: x[INDEX],
    "mask": lambda x: x[x > 0],
    "cat": lambda x: torch.cat([x, x[:1]]),
    "sort": lambda x: x.sort(1).values,
    "repeat_interleave": lambda x: x.repeat_interleave(INDEX[:, 0].to(x.device), 0),
    "cross_entropy": lambda x: F.cross_entropy(x, INDEX[:, 0].to(x.device)),
    "binary_cross_entropy": lambda x: F.binary_cross_entropy_with_logits(x, x.detach().sigmoid().T),
    "kl_div": lambda x: F.kl_div(x.log_softmax(1), x.T.softmax(1), reduction="batchmean"),
    "l1_loss": lambda x: F.l1_loss(x, x.T.detach() + 1),
    "layer_norm": lambda x: F.layer_norm(x, [4], x[0], x[1]),
    "convolution": lambda x: F.conv2d(x[None, None], x[None, None, :2, :2]),
    "interpolate": lambda x: F.interpolate(x[None, None], scale_factor=2, mode="bilinear"),
    "fft": lambda x: torch.fft.rfft(x).conj().imag,
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
    "empty": lambda x: x[:0].exp().sum() + x,
}


def agree(function, *inputs):
    results = []
    for device in ("cpu", "npu"):
        leaves = [tensor.detach().to(device).requires_grad_() for tensor in inputs]
        out = function(*leaves)
        results.append([out, *torch.autograd.grad(out.sin().sum(), leaves)])
    on_card(*results[1])
    for expected, actual in zip(*results, strict=True):
        close(actual, expected)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    torch.manual_seed(0)
    agree(FUNCTIONS[name], torch.randn(4, 4))


BATCHES = st.sampled_from([None, (), (1,), (2,), (3, 1), (1, 2)])


@given(BATCHES, BATCHES)
def test_matmul_gradients_for_every_kind_of_shape(left_batch, right_batch):
    torch.manual_seed(0)
    left = torch.randn((3,) if left_batch is None else (*left_batch, 2, 3))
    right = torch.randn((3,) if right_batch is None else (*right_batch, 3, 4))
    agree(torch.matmul, left, right)


def test_the_second_derivative_of_matmul():
    def penalty(left, right):
        return torch.autograd.grad((left @ right).tanh().sum(), left, create_graph=True)[0]

    torch.manual_seed(0)
    agree(penalty, torch.randn(2, 2, 3), torch.randn(3, 4))


def test_a_lazy_module_gets_its_weights_on_the_card():
    layer, x = torch.nn.LazyLinear(3).cuda(), torch.randn(2, 5)
    close(layer(x.npu()), x @ layer.weight.cpu().T + layer.bias.cpu())


def test_a_traced_convolution_follows_its_input():
    layer, x = torch.nn.Conv2d(3, 2, 3), torch.randn(1, 3, 8, 8)
    expected = layer(x + 1)
    close(torch.jit.trace(layer.npu(), x.npu())(x.npu() + 1), expected)


@pytest.mark.parametrize("layer", [torch.nn.LSTM(3, 4), torch.nn.GRU(3, 4)], ids=["LSTM", "GRU"])
def test_recurrent_layers(layer):
    agree(lambda x: copy.deepcopy(layer).to(x.device)(x)[0], torch.randn(5, 2, 3))


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
@pytest.mark.parametrize("product", [torch.mm, torch.matmul, lambda a, b: torch.addmm(b[0], a, b, beta=0)])
def test_16_bit_products_are_summed_in_float32_and_rounded_once(product, dtype):
    left, right = torch.randint(-9, 9, (3, 3000)).to(dtype), torch.randint(-9, 9, (3000, 5)).to(dtype)
    result = product(left.npu(), right.npu())
    assert result.dtype == dtype and torch.equal(result.cpu(), (left.long() @ right.long()).to(dtype))


def test_out_arguments_are_resized_and_written():
    x = torch.randn(3, 4)
    values, indices = torch.empty(0, device="npu"), torch.empty(0, dtype=torch.long, device="npu")
    assert torch.topk(x.npu(), 2, out=(values, indices))[0] is values
    close(values, x.topk(2).values)
    close(indices, x.topk(2).indices)


def test_results_stay_on_the_card_of_their_inputs():
    assert (torch.ones(2, device="npu:1") + 1).get_device() == 1


@pytest.mark.parametrize("other", ["cpu", "npu:1"])
def test_tensors_on_two_devices_are_refused(other):
    x = torch.ones(2, device="npu:0")
    close(x + torch.tensor(1.0), torch.full([2], 2))
    with pytest.raises(RuntimeError, match=f"same device.*npu:0 and {other}"):
        x + torch.ones(2, device=other)


def test_random_numbers_follow_the_generator_of_the_card_alone():
    torch.manual_seed(1)
    host_state, state = torch.get_rng_state(), torch.npu.get_rng_state()
    first, second = (torch.rand(8, device="npu") for _ in range(2))
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), host_state)
    torch.npu.set_rng_state(state)
    assert torch.equal(torch.rand(8, device="npu"), first)


def test_inactive_dropout_draws_no_random_number_under_inference_mode():
    x, state = torch.ones(4, device="npu"), torch.npu.get_rng_state()
    with torch.inference_mode():
        assert F.dropout(x, 0.5, training=False) is x
    assert torch.equal(torch.npu.get_rng_state(), state)


def test_dropout_passes_gradients_where_it_passed_values():
    torch.manual_seed(0)
    x = torch.ones(1001, device="npu", requires_grad=True)
    out = F.dropout(x, 0.75)
    out.sum().backward()
    assert set(out.tolist()) == {0, 4}
    assert 200 < out.count_nonzero() < 300
    close(x.grad, out)


def test_threads_compute_at_once():
    totals = {}

    def work(number):
        totals[number] = sum(torch.full([4], number, device="npu").sum().item() for _ in range(50))

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {number: 200 * number for number in range(4)}


def test_reads_from_the_card_are_counted():
    x = torch.ones(3, device="npu")
    counters().reset()
    y = (x + x).sum()
    assert (counters().calls["add"], counters().calls["host_sync"]) == (1, 0)
    y.item(), x.cpu(), x.nonzero(), x[x > 0]
    assert counters().calls["host_sync"] == 4


def test_a_missing_operator_is_named():
    x = torch.ones(2, 2, device="npu")
    with pytest.raises(NotImplementedError, match="npu_add_rms_norm is not emulated"):
        torch_npu.npu_add_rms_norm(x, x, x[0])
    with pytest.raises(RuntimeError, match="FastGelu"):
        torch_npu.fast_gelu(x)


def test_a_card_without_the_layer():
    """One process for all that needs bare torch_npu, or variables of its own."""
    source = """
        import sys, pytest, torch, torch_npu
        from unittest import mock

        assert "npu_compat" not in sys.modules and not torch.cuda.is_available()
        assert (torch.npu.device_count(), torch.npu.get_device_name()) == (1, "Ascend910_9391")
        assert torch_npu.utils.get_cann_version() == "8.5.0"

        wide, unit = torch.eye(2).double().npu(), torch.eye(2).npu()
        with pytest.raises(RuntimeError, match="not implemented for DT_DOUBLE"):
            wide @ wide
        with pytest.raises(RuntimeError, match="not implemented for DT_COMPLEX64"):
            torch.complex(unit, unit)[torch.tensor([0]).npu()]
        with pytest.raises(RuntimeError, match="561103"):
            unit.to(torch.float8_e4m3fn)

        with pytest.raises(RuntimeError, match="larger than 8 dimensions"):
            torch.ones([2] * 9).npu().tanh()
        with pytest.raises(RuntimeError, match="DT_BFLOAT16"):
            torch.mv(unit.bfloat16(), unit[0].bfloat16())
        indices = torch.nn.functional.max_pool2d(unit[None, None], 2, return_indices=True)[1]
        assert (indices.dtype, indices.shape) == (torch.int8, (1, 1, 4, 64))
        assert len(torch.nn.utils.rnn.pack_padded_sequence(unit, [2, 1]).data) == 4
        with mock.patch.dict("os.environ", NPU_COMPAT_EMULATED=""):
            assert torch_npu._C._npu_getDeviceCount() == 1

        before, total = torch.npu.mem_get_info()
        assert total == 64 * 2**30
        large = torch.empty(2**30, dtype=torch.uint8, device="npu")
        assert large[-5:].fill_(2).sum() == 10
        assert any(segment["is_expandable"] for segment in torch.npu.memory_snapshot())
        assert before - torch.npu.mem_get_info()[0] >= 2**30
        with pytest.raises(RuntimeError, match="out of memory"):
            torch.empty(64 * 2**30, dtype=torch.uint8, device="npu")
        del large
        torch.npu.empty_cache()
        assert torch.npu.mem_get_info()[0] >= before
    """
    environment = card_environment(
        NPU_COMPAT_EMULATED_SOC="Ascend910_9391",
        NPU_COMPAT_EMULATED_CANN="8.5.0",
        ASCEND_RT_VISIBLE_DEVICES="1",
        PYTORCH_NPU_ALLOC_CONF="expandable_segments:True",
    )
    python(source, env=environment)


@pytest.mark.parametrize("is_causal", [True, False], ids=["causal", "masked"])
def test_torch_npus_own_attention_builds_its_mask(is_causal):
    q, mask = torch.randn(2, 2, 5, 16), torch.ones(5, 5, dtype=torch.bool).triu().T
    given = None if is_causal else mask.to("npu").expand(2, 1, 5, 5)
    out = torch.ops.aten.scaled_dot_product_attention(*[q.to("npu")] * 3, given, is_causal=is_causal)
    torch.testing.assert_close(out.cpu(), F.scaled_dot_product_attention(q, q, q, mask))


def test_optimizers_take_the_foreach_path_as_on_a_card():
    weight = torch.ones(2, device="npu", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    counters().reset()
    torch.optim.SGD([weight], lr=0.5).step()
    assert counters().calls["_foreach_add_"] == 1
    assert weight.tolist() == [0.5, 0.5]

"""Training through the engine: dropout, checkpointing, autocast and other hardware."""

import copy
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from attention_cases import Pack
from dense_attention import compare, dense, qkv, tensors
from npu_compat.attention import fused_attention, training_operator
from npu_compat.core import routes
from support import card_environment, close, python

pytestmark = pytest.mark.filterwarnings("ignore::npu_compat.core.routes.FallbackWarning")

SPLIT = Pack([14, 10], [14, 10], True, None, ((2, 6), (16, 21)), "itself")
MERGED = Pack([32], [32], True, None, tuple((n, n + 3) for n in range(1, 30, 4)))
ROUTES = {"split": (SPLIT, None), "merged": (MERGED, None), "chunked": (SPLIT, 5.0)}


@pytest.mark.parametrize(("route", "device"), [*((route, "npu") for route in ROUTES), ("chunked", "cpu")])
def test_dropout_uses_one_mask_forward_and_backward(route, device):
    pack, softcap = ROUTES[route]
    tokens = sum(pack.q_lengths)

    def attend(*inputs):
        torch.manual_seed(3)
        return fused_attention(*inputs, **pack.arguments(), softcap=softcap, dropout=0.25)

    zeros = torch.zeros(tokens, 4, 32, device=device)
    weights = attend(zeros, zeros[:, :2], torch.eye(tokens, 32, device=device)[:, None].repeat(1, 2, 1))
    kept = weights.cpu().transpose(0, 1)[..., :tokens] > 0
    assert 0.65 < kept.sum() / (4 * pack.mask().sum()) < 0.85
    shapes = qkv(tokens, size=32)
    compare(attend, lambda *t: dense(*t, pack.mask(), softcap=softcap, factors=kept / 0.75), *shapes, device=device)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(route, reentrant):
    pack, softcap = ROUTES[route]

    def attend(*inputs):
        return fused_attention(*inputs, **pack.arguments(), softcap=softcap, dropout=0.3).square()

    def gradients(function):
        torch.manual_seed(0)
        inputs = [t.requires_grad_() for t in tensors(qkv(sum(pack.q_lengths)), torch.float32)]
        (function(*inputs) + function(*inputs)).sum().backward()
        return torch.cat([t.grad.flatten() for t in inputs])

    close(gradients(lambda *t: checkpoint(attend, *t, use_reentrant=reentrant)), gradients(attend), 1e-6)


@pytest.mark.parametrize("route", ROUTES)
def test_autocast_picks_the_dtype_and_no_more(route):
    pack, softcap = ROUTES[route]
    q, k, v = tensors(qkv(sum(pack.q_lengths)), torch.float32)
    expected = fused_attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), **pack.arguments(), softcap=softcap)
    with torch.autocast("cuda", torch.bfloat16):
        actual = fused_attention(q, k, v.bfloat16(), **pack.arguments(), softcap=softcap)
    assert actual.dtype == torch.bfloat16
    close(actual, expected, 0)


@pytest.mark.parametrize("route", ROUTES)
def test_training_after_inference_mode_with_the_same_pattern(route):
    pack, softcap = ROUTES[route]
    pack = pack._replace(window=(19, 0))
    shapes = qkv(sum(pack.q_lengths))
    training_operator._compressed_masks.clear()
    with torch.inference_mode():
        fused_attention(*tensors(shapes), **pack.arguments(), softcap=softcap)
    compare(
        lambda *t: fused_attention(*t, **pack.arguments(), softcap=softcap),
        lambda *t: dense(*t, pack.mask(), softcap=softcap),
        *shapes,
    )


def test_the_chunked_path_saves_only_its_inputs_and_is_announced_once():
    inputs, saved = [t.transpose(1, 2).requires_grad_() for t in tensors(qkv(40, batch=[1]))], []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t)
    with warnings.catch_warnings(record=True) as notices, hooks:
        warnings.simplefilter("always")
        for _ in range(2):
            fused_attention(*inputs, softcap=2.0)
    assert sum(saved) == 2 * sum(t.numel() for t in inputs)
    assert ["softcap" in str(notice.message) for notice in notices] == [True]
    assert routes.snapshot()["fallbacks"][0]["places"][0]["file"] == __file__


class TinyModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(20, 32), torch.nn.Linear(32, 20)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(32, 64) for _ in range(2))

    def forward(self, ids, attend):
        x = self.embed(ids)
        for layer in self.layers:
            x = x + attend(*layer(x).view(-1, 8, 8).split([4, 2, 2], 1)).flatten(1)
        return torch.nn.functional.cross_entropy(self.head(x), ids.roll(-1))


@pytest.mark.parametrize("route", ROUTES)
def test_a_tiny_model_follows_eager_attention_step_by_step(route):
    pack, softcap = ROUTES[route]
    torch.manual_seed(0)
    start, ids = TinyModel(), torch.randint(20, (sum(pack.q_lengths),))

    def losses(model, ids, attend):
        optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.3), []
        for _ in range(8):
            optimizer.zero_grad()
            seen.append(model(ids, attend))
            seen[-1].backward()
            optimizer.step()
        return torch.stack(seen)

    expected = losses(copy.deepcopy(start).double(), ids, lambda *t: dense(*t, pack.mask(), softcap=softcap))
    close(losses(start.npu(), ids.npu(), lambda *t: fused_attention(*t, **pack.arguments(), softcap=softcap)), expected)
    assert expected[-1] < 0.7 * expected[0]


@pytest.mark.parametrize(
    ("machine", "launches"),
    [
        ({"NPU_COMPAT_EMULATED_CANN": "8.5.0"}, {"npu_fusion_attention TND": 4}),
        ({"NPU_COMPAT_EMULATED_SOC": "Ascend310P3"}, {"chunked": 2}),
    ],
)
def test_sinks_on_other_machines(machine, launches):
    if "sink" not in str(torch.ops.npu.npu_fusion_attention.default._schema):
        launches = {"chunked": 2}
    source = f"""
        import npu_compat
        from attention_cases import Pack
        from dense_attention import compare, dense, qkv
        from npu_compat.attention import fused_attention

        for pack in {SPLIT}, {MERGED}:
            compare(
                lambda q, k, v, sinks: fused_attention(q, k, v, **pack.arguments(), sinks=sinks),
                lambda q, k, v, sinks: dense(q, k, v, pack.mask(), sinks),
                *qkv(sum(pack.q_lengths)),
                (4,),
            )
        assert npu_compat.report()["attention"] == {launches}, npu_compat.report()["attention"]
    """
    python(source, env=card_environment(**machine))

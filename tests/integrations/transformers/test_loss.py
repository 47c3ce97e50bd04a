"""The chunked causal loss, against torch's cross-entropy in float64 on the CPU."""

import functools

import pytest
import torch
from torch.nn import functional as F
from torch.utils import checkpoint
from transformers.loss import loss_utils

from npu_compat.core import routes
from npu_compat.integrations.transformers import loss as chunking
from npu_compat.kernels.loss import cross_entropy_loss
from support import close

WORDS = 50
NAME = "transformers.loss.loss_utils.ForCausalLMLoss"


@pytest.fixture(autouse=True)
def _small_logits_are_chunked_too(monkeypatch):
    monkeypatch.setattr(chunking, "_FEWEST_LOGITS", 1)
    routes.FUSIONS.clear()
    torch.manual_seed(0)


def inputs(dtype=torch.float32, length=13):
    labels = torch.randint(WORDS, (3, length))
    labels[0, : length // 2] = -100
    return (3 * torch.randn(3, length, WORDS)).to(dtype), labels


def both(logits, labels, **options):
    """Each side's loss and logits."""
    ours, theirs = logits.cuda().requires_grad_(), logits.double().requires_grad_()
    actual = loss_utils.LOSS_MAPPING["ForCausalLM"](logits=ours, labels=labels.cuda(), vocab_size=WORDS, **options)
    assert routes.FUSIONS[NAME]["fused"]
    targets = options.get("shift_labels", F.pad(labels[:, 1:], (0, 1), value=options.get("ignore_index", -100)))
    ignored = options.get("ignore_index", -100)
    total = F.cross_entropy(theirs.flatten(0, 1), targets.flatten(), ignore_index=ignored, reduction="sum")
    return actual, ours, total / options.get("num_items_in_batch", (targets != ignored).sum()), theirs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_items_in_batch": 70}, {"num_items_in_batch": torch.tensor(70)}, {"use_cache": False}],
    ids=["mean", "number", "tensor", "model's keyword"],
)
@pytest.mark.parametrize("length", [2, 13])
def test_loss_and_gradient(dtype, options, length):
    logits, labels = inputs(dtype, length)
    actual, ours, expected, theirs = both(logits, labels, **options)
    (actual * 1000 / 3).backward(), (expected * 1000 / 3).backward()
    assert actual.dtype == torch.float32
    close(actual, expected, 1e-5)
    torch.testing.assert_close(ours.grad.cpu().double(), theirs.grad, atol=1e-4, rtol=8 * torch.finfo(dtype).eps)
    assert torch.equal(ours.detach().cpu(), logits)


def test_shifted_labels_and_another_ignored_label():
    logits, labels = inputs()
    actual, _, expected, _ = both(logits, labels, shift_labels=labels.clamp(min=0), ignore_index=0)
    close(actual, expected)


def test_a_batch_with_no_label_has_a_gradient_of_zero():
    logits, labels = inputs()
    actual, ours, _, _ = both(logits, torch.full_like(labels, -100))
    actual.backward()
    assert actual.isnan() and not ours.grad.any()


def test_a_label_outside_the_vocabulary_is_an_error():
    logits, labels = inputs()
    with pytest.raises(IndexError, match="out of bounds"):
        both(logits, labels.masked_fill(labels >= 0, WORDS))


def test_a_retained_graph_and_logits_changed_in_place():
    actual, ours, expected, theirs = both(*inputs())
    ours.detach().zero_()
    for loss in (actual, expected):
        (2 * loss).backward(retain_graph=True), (3 * loss).backward()
    close(ours.grad, theirs.grad)


def test_second_derivative():
    actual, ours, expected, theirs = both(*inputs())
    for loss, logits in ((actual, ours), (expected, theirs)):
        (100 * torch.autograd.grad(loss, logits, create_graph=True)[0]).square().sum().backward()
    close(ours.grad, theirs.grad)


def test_another_librarys_cross_entropy_is_respected(monkeypatch):
    monkeypatch.setattr(loss_utils, "fixed_cross_entropy", lambda source, *_, **__: source.mean())
    logits, labels = inputs()
    close(loss_utils.ForCausalLMLoss(logits.cuda(), labels.cuda(), WORDS), logits.mean())
    assert not routes.FUSIONS[NAME]["fused"]


@pytest.mark.parametrize("disguise", [functools.wraps(F.cross_entropy), torch.enable_grad()])
def test_a_patch_of_torchs_cross_entropy_is_respected_however_it_looks(disguise, monkeypatch):
    logits, labels = inputs()
    both(logits, labels)
    original = F.cross_entropy
    monkeypatch.setattr(F, "cross_entropy", disguise(lambda *a, **k: original(*a, **k, label_smoothing=0.5)))
    close(*(loss_utils.ForCausalLMLoss(logits.to(each), labels.to(each), WORDS) for each in ("cuda", "cpu")))


def test_a_second_derivative_after_a_write_to_the_logits_is_an_error():
    actual, ours, _, _ = both(*inputs())
    ours.detach().zero_()
    with pytest.raises(RuntimeError, match="modified in place"):
        torch.autograd.grad(actual, ours, create_graph=True)


def test_batched_gradients_and_selective_checkpointing():
    def contexts():
        return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten._log_softmax.default])

    results, (logits, labels) = [], inputs()
    for device in ("cuda", "cpu"):
        leaf = logits.to(device).requires_grad_()
        loss = functools.partial(loss_utils.ForCausalLMLoss, labels=labels.to(device), vocab_size=WORDS)
        [batched] = torch.autograd.grad(
            loss(leaf), leaf, torch.tensor([1.0, 2.0], device=device), is_grads_batched=True
        )
        checkpoint.checkpoint(loss, leaf, use_reentrant=False, context_fn=contexts).backward()
        results.append(batched + leaf.grad)
    close(*results)


def test_flash_attns_cross_entropy_has_a_second_derivative():
    logits, labels = (each.flatten(0, 1) for each in inputs())
    ours, theirs = logits.cuda().requires_grad_(), logits.double().requires_grad_()
    actual = cross_entropy_loss(ours, labels.cuda(), label_smoothing=0.1, logit_scale=0.5, lse_square_scale=0.01)[0]
    z_losses = 0.01 * (theirs / 2).logsumexp(1).square() * (labels >= 0)
    expected = F.cross_entropy(theirs / 2, labels, label_smoothing=0.1, reduction="none") + z_losses
    for losses, leaf in ((actual, ours), (expected, theirs)):
        torch.autograd.grad(losses.square().sum(), leaf, create_graph=True)[0].square().sum().backward()
    close(ours.grad, theirs.grad, 1e-3)


def test_peak_memory():
    logits = torch.randn(1, 256, 8000).bfloat16().cuda().requires_grad_()
    labels = torch.randint(8000, (1, 256), device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    loss_utils.ForCausalLMLoss(logits, labels, 8000).backward()
    assert 2 + (torch.cuda.max_memory_allocated() - before) / logits.numel() <= 7

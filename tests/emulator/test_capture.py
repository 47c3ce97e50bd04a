"""Graph capture on the emulator: it runs nothing, replays by address, and refuses what a card refuses."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from graph_support import captured
from npu_compat.emulator import counters
from support import close


def test_a_capture_writes_nothing_and_a_replay_launches_nothing():
    x, total, out = (torch.full((4,), value, device="cuda") for value in (1.0, 0.0, -1.0))

    def step():
        total.add_(x)
        torch.mul(total, 2, out=out)
        return out.sort(descending=True)

    graph, (values, order) = captured(step)
    assert (total.tolist(), out.tolist()) == ([0] * 4, [-1] * 4)
    x.copy_(torch.tensor([1.0, 3, 2, 0]))
    counters().reset()
    graph.replay(), graph.replay()
    assert set(counters().calls) <= {"fill_"}  # Older torch_npus set the generator's seed before each replay.
    assert (total.tolist(), values.tolist(), order.tolist()) == ([2, 6, 4, 0], [12, 8, 4, 0], [1, 2, 0, 3])


def test_a_host_scalar_is_frozen_and_pinned_memory_is_followed():
    scalar, source, target = torch.tensor(2.0), torch.ones(3).pin_memory(), torch.zeros(3).pin_memory()
    graph, _ = captured(lambda: target.copy_(source.cuda(non_blocking=True) * scalar, non_blocking=True))
    scalar.fill_(100), source.fill_(3)
    graph.replay()
    assert target.tolist() == [6] * 3


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[torch.tensor([0, 1])],
        lambda x: x + torch.tensor([1.0] * 4, device="cuda"),
        lambda x: x.copy_(torch.ones(4), non_blocking=True),
        lambda x: torch.cuda.synchronize(),
        lambda x: torch.cuda.current_stream().synchronize(),
    ],
)
def test_a_wait_for_the_card_is_refused_and_the_card_still_works(step):
    x = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="107027"):
        captured(step, x)
    assert (x + 1).tolist() == [2] * 4


def test_an_aclop_convolution_is_refused_and_the_layer_avoids_it():
    convolution, x = nn.Conv2d(2, 2, 3).cuda().requires_grad_(False), torch.randn(1, 2, 5, 5, device="cuda")

    def through_aclop():
        torch.npu.config.allow_internal_format = True
        try:
            convolution(x)
        finally:
            torch.npu.config.allow_internal_format = False

    with pytest.raises(RuntimeError, match="Cannot run aclop operators"):
        captured(through_aclop)
    graph, out = captured(convolution, x)
    graph.replay()
    close(out, convolution(x), 0)


def test_each_replay_draws_the_numbers_that_eager_code_would():
    x = torch.ones(2, 16, device="cuda")

    def step():
        return F.dropout(x, 0.5) + torch.randn_like(x) + torch.multinomial(x.softmax(-1) * 1, 1)

    graph, out = captured(step)
    torch.cuda.manual_seed(3)
    expected = [step(), step()]
    torch.cuda.manual_seed(3)
    for each in expected:
        graph.replay()
        close(out, each, 0)
    assert not torch.equal(*expected)
    with pytest.raises(RuntimeError, match="philox_engine_inputs"):
        captured(lambda: torch.randperm(4, device="cuda"))


def test_a_bad_value_fails_at_the_replay_that_meets_it():
    table, index = torch.eye(3, device="cuda"), torch.tensor([1], device="cuda")
    graph, _ = captured(F.embedding, index, table)
    index.fill_(7)
    with pytest.raises(RuntimeError, match="failed in a replay"):
        graph.replay()


def test_a_second_stream_joins_the_capture():
    x, side = torch.ones(2, device="cuda"), torch.cuda.Stream()

    def step():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.mul_(3)
        torch.cuda.current_stream().wait_stream(side)
        x.add_(1)

    graph, _ = captured(step)
    assert x.tolist() == [1, 1]
    graph.replay()
    assert x.tolist() == [4, 4]


def _network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 9))


def _train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for tokens in torch.randint(9, (3, 6), generator=torch.Generator().manual_seed(1)).to(model[0].weight.device):
        optimizer.zero_grad()
        F.cross_entropy(model(tokens), tokens).backward()
        optimizer.step()
    return torch.cat([parameter.flatten() for parameter in model.parameters()])


def test_make_graphed_callables_trains_as_the_cpu_does():
    model = torch.cuda.make_graphed_callables(_network().cuda(), (torch.zeros(6, dtype=torch.long, device="cuda"),))
    counters().reset()
    close(_train(model), _train(_network()))
    assert not counters().calls["gelu"] + counters().calls["gelu_backward"]


def test_a_whole_training_step_with_its_optimizer():
    model, tokens = _network().cuda(), torch.arange(6, device="cuda")
    expected = copy.deepcopy(model).cpu()
    ours = torch.optim.AdamW(model.parameters(), 0.01, capturable=True)
    theirs = torch.optim.AdamW(expected.parameters(), 0.01)

    def step(model, optimizer, tokens):
        optimizer.zero_grad()
        F.cross_entropy(model(tokens), tokens).backward()
        optimizer.step()

    step(model, ours, tokens), step(expected, theirs, tokens.cpu())
    graph, _ = captured(step, model, ours, tokens)
    for _ in range(2):
        tokens.add_(1)
        graph.replay(), step(expected, theirs, tokens.cpu())
    for actual, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        close(actual, wanted)

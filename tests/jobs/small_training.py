"""Three steps of SGD on four rows, which two ranks must compute as one process on the CPU does."""

import torch
from torch import nn

from support import close, on_card

DATA = torch.arange(16.0).view(4, 4).sin()
STEPS, LEARNING_RATE = 3, 0.1


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def train(model, rows, optimizer_class=torch.optim.SGD):
    optimizer = optimizer_class(model.parameters(), lr=LEARNING_RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()


def is_trained(model, optimizer_class=torch.optim.SGD):
    reference = network()
    train(reference, DATA, optimizer_class)
    with torch.no_grad():
        output = model(DATA.cuda())
    on_card(output)
    close(output, reference(DATA))


def rows_of(rank):
    return DATA[2 * rank : 2 * rank + 2].cuda()


def matches_one_process(model, rank):
    train(model, rows_of(rank))
    is_trained(model)

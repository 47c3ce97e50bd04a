"""A short training run beside the same one on the CPU, and its checkpoint."""

from __future__ import annotations

import copy
import importlib.util
import os
from collections.abc import Callable

import torch
from torch import Tensor, nn

from npu_compat.selftest.checks import dense
from npu_compat.selftest.checks.common import Setting, Yields, half_dtype, measure
from npu_compat.selftest.results import Measure

_WORDS, _WIDTH, _LENGTH, _STEPS = 32, 64, 24, 12


class _Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(_WORDS, _WIDTH), nn.LayerNorm(_WIDTH)
        self.qkv, self.head = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WORDS)

    def forward(self, tokens: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        x = self.embedding(tokens[:, :-1])
        x = x + attend(*self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).unbind(2)).flatten(2)
        return nn.functional.cross_entropy(self.head(nn.functional.gelu(x)).flatten(0, 1), tokens[:, 1:].flatten())


def _train(loss_of: Callable[[], Tensor], optimizer: torch.optim.Optimizer, steps: int) -> Tensor:
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def save_and_reload(setting: Setting) -> Yields:
    from flash_attn import flash_attn_func

    tokens = torch.randint(_WORDS, (2, _LENGTH + 1))

    def on_card(model: _Model) -> tuple[Callable[[], Tensor], torch.optim.Optimizer]:
        def loss_of() -> Tensor:
            with torch.autocast("cuda", dtype=half_dtype()):
                return model(tokens.to("cuda"), lambda *qkv: flash_attn_func(*qkv, causal=True))  # type: ignore[no-any-return]

        return loss_of, torch.optim.AdamW(model.to("cuda").parameters(), lr=1e-2)

    model, reloaded = _Model(), _Model()
    reference, attend = copy.deepcopy(model).double(), dense.attention("BSND", dense.band(_LENGTH, _LENGTH))
    expected = _train(lambda: reference(tokens, attend), torch.optim.AdamW(reference.parameters(), lr=1e-2), _STEPS)
    loss_of, optimizer = on_card(model)
    losses = _train(loss_of, optimizer, _STEPS)
    yield measure("each step's loss", losses, expected, 3e-2)
    yield Measure("the last loss as a share of the first", float(losses[-1] / losses[0]), 0.5)
    yield f"the loss went from {losses[0]:.2f} to {losses[-1]:.2f}"

    path = setting.folder / f"checkpoint-{os.getpid()}"
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    saved = torch.load(path, map_location="cuda", weights_only=True)
    if importlib.util.find_spec("safetensors"):
        from safetensors.torch import load_file, save_file

        save_file(saved["model"], f"{path}.safetensors")
        saved["model"] = load_file(f"{path}.safetensors", device="cuda")
    reloaded_loss_of, reloaded_optimizer = on_card(reloaded)
    reloaded.load_state_dict(saved["model"])
    reloaded_optimizer.load_state_dict(saved["optimizer"])
    resumed = _train(reloaded_loss_of, reloaded_optimizer, 3)
    yield measure("three more losses after reloading", resumed, _train(loss_of, optimizer, 3), 1e-2)

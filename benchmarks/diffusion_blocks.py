"""A block of Wan and one of FLUX, with those projects' formulas for the norm and rotary embedding, and hand ports."""

import math
import os

import torch
import torch_npu
from torch import nn
from torch.nn import functional

WIDTH, HEADS, HEAD_WIDTH = 256, 4, 64
GRID = (4, 8, 8)  # Frames, rows and columns.


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.ones(width)), 1e-6

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)).type_as(x) * self.weight


def turns_of_grid(turns, frames, rows, columns):
    """One complex number for each token and pair of channels. The pairs are shared out among the three axes."""
    third = turns.shape[1] // 3
    of_frame, of_row, of_column = turns.split([turns.shape[1] - 2 * third, third, third], dim=1)
    parts = of_frame[:frames, None, None], of_row[None, :rows, None], of_column[None, None, :columns]
    return torch.cat([each.expand(frames, rows, columns, -1) for each in parts], -1).flatten(0, 2).unsqueeze(1)


@torch.autocast("cuda", enabled=False)
def wan_rope_apply(x, grids, turns):
    """Each sample is multiplied in complex128, and its padding is passed on."""
    samples = []
    for number, (frames, rows, columns) in enumerate(grids.tolist()):
        length = frames * rows * columns
        numbers = torch.view_as_complex(x[number, :length].to(torch.float64).reshape(length, x.size(2), -1, 2))
        turned = torch.view_as_real(numbers * turns_of_grid(turns, frames, rows, columns)).flatten(2)
        samples.append(torch.cat([turned, x[number, length:]]))
    return torch.stack(samples).float()


def wan_by_hand(x, grids, turns):
    samples = []
    for number, grid in enumerate(grids.tolist()):
        length = math.prod(grid)
        parts = torch.view_as_real(turns_of_grid(turns, *grid))[None]
        cos, sin = (each.repeat_interleave(2, -1) for each in parts.unbind(-1))
        turned = torch_npu.npu_rotary_mul(x[number, None, :length].float(), cos, sin, "interleave")[0]
        samples.append(torch.cat([turned, x[number, length:]]))
    return torch.stack(samples)


def flux_apply_rope(q, k, matrices):
    """Each pair of channels is multiplied by a 2 x 2 matrix."""
    pairs = [each.float().reshape(*each.shape[:-1], -1, 1, 2) for each in (q, k)]
    turned_q, turned_k = (matrices[..., 0] * each[..., 0] + matrices[..., 1] * each[..., 1] for each in pairs)
    return turned_q.reshape(*q.shape).type_as(q), turned_k.reshape(*k.shape).type_as(k)


def flux_by_hand(q, k, matrices):
    cos, sin = (matrices[..., row, 0].repeat_interleave(2, -1) for row in (0, 1))
    return tuple(torch_npu.npu_rotary_mul(each.float(), cos, sin, "interleave").type_as(each) for each in (q, k))


class WanBlock(nn.Module):
    """Self-attention with norms across all heads, and a GELU MLP."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm_q, self.norm_k = RMSNorm(WIDTH), RMSNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH))

    @staticmethod
    def positions():
        angles = torch.outer(torch.arange(64.0), torch.logspace(0, -4, HEAD_WIDTH // 2))
        # Wan's table is complex128. Without the layer the card refuses to join that, so those ways get complex64.
        angles = angles.double() if os.environ.get("NPU_COMPAT") != "0" else angles
        return torch.tensor([GRID]), torch.polar(torch.ones_like(angles), angles).npu()

    def forward(self, x, grids, turns):
        normed = functional.layer_norm(x, (WIDTH,))
        q, k, v = self.norm_q(self.q(normed)), self.norm_k(self.k(normed)), self.v(normed)
        q, k, v = (each.unflatten(-1, (HEADS, -1)) for each in (q, k, v))
        q, k = (wan_rope_apply(each, grids, turns).to(v.dtype) for each in (q, k))
        attended = functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)))
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(functional.layer_norm(x, (WIDTH,)))


class FluxBlock(nn.Module):
    """A single-stream block: attention and the MLP side by side, with a norm for each head."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, 7 * WIDTH), nn.Linear(5 * WIDTH, WIDTH)
        self.norm_q, self.norm_k = RMSNorm(HEAD_WIDTH), RMSNorm(HEAD_WIDTH)

    @staticmethod
    def positions():
        angles = torch.outer(torch.arange(float(math.prod(GRID))), torch.logspace(0, -4, HEAD_WIDTH // 2))
        matrices = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))
        return (matrices[None, None].npu(),)

    def forward(self, x, matrices):
        qkv, hidden = self.first(functional.layer_norm(x, (WIDTH,))).split([3 * WIDTH, 4 * WIDTH], -1)
        q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(
            *flux_apply_rope(self.norm_q(q), self.norm_k(k), matrices), v
        )
        both = torch.cat([attended.transpose(1, 2).flatten(2), functional.gelu(hidden, approximate="tanh")], -1)
        return x + self.second(both)


BLOCKS = {"wan": WanBlock, "flux": FluxBlock}
HAND_PORTS = {"wan_rope_apply": wan_by_hand, "flux_apply_rope": flux_by_hand}

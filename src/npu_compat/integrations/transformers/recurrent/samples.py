"""Finds the packed samples for one call of a recurrent kernel."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_compat.attention import tracing
from npu_compat.integrations.transformers.attention import model_call
from npu_compat.kernels.recurrent.packing import samples_of_bounds
from npu_compat.torch_internals import capture, modes

KEYWORDS = ("seq_idx", "cu_seqlens", "cu_seq_lens_q")


def find(x: Tensor, keywords: dict[str, Any], room: int = 0) -> Tensor | None:
    """Each token's sample, for x of [batch, tokens, ...], or None if each row is one sample.

    Most models tell their recurrent layers nothing, or only some of them, so the model's own arguments come first.
    A cache may have put up to `room` earlier tokens before the model's, which then belong to the first sample.
    """
    batch, length = x.shape[:2]
    if length < 2:
        return None
    bounds = next((keywords[name] for name in KEYWORDS[1:] if keywords.get(name) is not None), None)
    samples = keywords.get("seq_idx")
    if not tracing.is_tracing_one_graph():
        is_told = samples is not None or bounds is not None
        has_answer, of_model = _of_model_call(batch, length, room, is_told, x.device)
        # Bounds that come with several padded rows count only the real tokens, so they do not describe x.
        if has_answer or (samples is None and batch > 1 and model_call.current() is not None):
            samples, bounds = of_model, None
    if samples is None and bounds is not None:
        return samples_of_bounds(bounds.to(x.device), batch * length).view(batch, length)
    if samples is None:
        return None
    samples = samples.to(x.device).expand(batch, -1)
    earlier = length - samples.shape[1]
    return torch.cat([samples[:, :1].expand(-1, earlier), samples], 1) if 0 < earlier <= room else samples


@tracing.never_traced
def _of_model_call(
    batch: int, length: int, room: int, is_told: bool, device: torch.device
) -> tuple[bool, Tensor | None]:
    """Whether the model's call settles the samples, and what it says."""
    call = model_call.current()
    if is_told and (call is None or capture.is_capturing()):
        return False, None
    if call is not None and call.size is not None and 0 < length - call.size[1] <= room:
        length = call.size[1]
    bounds = model_call.boundaries(find, batch, length)
    if bounds is None:
        return not is_told, None
    return True, _on_card(bounds, batch, device)


@capture.cache(4)
def _on_card(bounds: tuple[int, ...], batch: int, device: torch.device) -> Tensor:
    """All layers share one copy. It depends only on these values, so it cannot go stale."""
    samples = np.repeat(np.arange(len(bounds) - 1, dtype=np.int32), np.diff(bounds)).reshape(batch, -1)
    with torch.inference_mode(False), modes.unobserved():
        return capture.to_device(torch.from_numpy(samples), device)

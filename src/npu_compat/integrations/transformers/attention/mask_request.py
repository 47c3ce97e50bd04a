"""What a model asked its mask function for, kept as a description until a layer needs it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from npu_compat.attention import host_copies, key_ranges
from npu_compat.attention.host_copies import HostCopy
from npu_compat.attention.key_ranges import Array
from npu_compat.attention.pattern import FULL, Band
from npu_compat.attention.prepared import PreparedMask
from npu_compat.integrations.transformers.attention import mask_rules, model_call
from npu_compat.integrations.transformers.attention.packing import Packing, samples

# A model builds all its masks before the first layer, so one device-to-host copy can serve them all.
_unread: weakref.WeakValueDictionary[int, MaskRequest] = weakref.WeakValueDictionary()


def dense_mask(arguments: dict[str, Any]) -> torch.Tensor:
    from transformers.masking_utils import sdpa_mask

    return sdpa_mask(**{**arguments, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


class MaskRequest:
    """Takes the keywords of a mask function, in the form of transformers 4 (`cache_position`) or 5 (`q_offset`)."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        from transformers.masking_utils import causal_mask_function

        self._arguments = arguments = {"mask_function": causal_mask_function, **arguments}
        self.call = model_call.current()
        if self.call is None:  # The caller may refill its buffers before a model reads this mask.
            for name in ("attention_mask", "cache_position"):
                if arguments.get(name) is not None:
                    arguments[name] = arguments[name].clone()
        self.tree = mask_rules.parse(arguments["mask_function"])
        self.padding: torch.Tensor | None = arguments.get("attention_mask")
        self.key_offset = int(arguments.get("kv_offset", 0))
        self._has_offset = arguments.get("cache_position") is None
        if self._has_offset:
            length, self.device = arguments["q_length"], torch.device(arguments.get("device", "cpu"))
            self._place = arguments.get("q_offset", 0)
            if isinstance(self._place, torch.Tensor):  # A static cache goes on counting in this very tensor.
                self._place = arguments["q_offset"] = self._place.clone()
        else:  # Compat: transformers < 5. It gives each query's position in place of an offset.
            self._place = arguments["cache_position"]
            length, self.device = len(self._place), self._place.device
        self.shape = key_ranges.Shape(int(arguments["batch_size"]), int(length), int(arguments["kv_length"]))
        self.dtype: torch.dtype = arguments.get("dtype", torch.float32)
        self._prepared: dict[tuple[HostCopy | None, ...], PreparedMask] = {}
        self._host: dict[int, Array] | None = None
        _unread[id(self)] = self

    def rules(self) -> set[Any]:
        return {node.rule for node in self.tree.walk()} if self.tree else {None}

    def read(self, also: Sequence[torch.Tensor | None] = ()) -> list[HostCopy | None]:
        """Brings the request's tensors to the host, if they are not there yet, and copies of `also` with them."""
        due = [request for request in list(_unread.values()) if self._host is None and request.device == self.device]
        tensors = [tensor for request in due for tensor in request._tensors()]
        copies = host_copies.read([*tensors, *also], model_call.current() or self.call)
        host = {id(tensor): copy.values for tensor, copy in zip(tensors, copies, strict=False) if copy}
        for request in due:
            request._host = host
            _unread.pop(id(request), None)
        return copies[len(tensors) :]

    def _tensors(self) -> list[torch.Tensor]:
        own = [tensor for tensor in (self.padding, self._place) if isinstance(tensor, torch.Tensor)]
        return own + (self.tree.tensors() if self.tree else [])

    def _values(self, tensor: Any) -> Any:
        assert self._host is not None
        return self._host[id(tensor)] if isinstance(tensor, torch.Tensor) else tensor

    def own_keys(self) -> Array:
        """The place of each query among this call's keys."""
        place = self._values(self._place)
        return (place + np.arange(self.shape.queries) if self._has_offset else place) - self.key_offset

    def key_mask(self) -> Array:
        """The keys that are not padding, from the first token on, whether or not the cache still holds them."""
        key_mask = np.ones((self.shape.batch, self.key_offset + self.shape.keys), bool)
        if self.padding is not None:
            given = self._values(self.padding)[: len(key_mask), : key_mask.shape[1]]
            key_mask[:, : given.shape[1]], key_mask[:, given.shape[1] :] = given != 0, False
        return key_mask

    def is_packed(self) -> bool:
        nodes = self.tree.walk() if self.tree else ()
        ids = (node.cells["packed_sequence_mask"] for node in nodes if node.rule is mask_rules.same_sample)
        return any(np.diff(self._values(tensor)).any() for tensor in ids)

    def prepared(self, band: Band, packing: Packing) -> PreparedMask:
        """transformers leaves packing out of the request if the model has a cache, so it is added here."""
        # https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/masking_utils.py#L876
        copies = tuple(self.read(packing))
        if copies not in self._prepared:
            self._prepared[copies] = self._prepare(band, *copies)
        return self._prepared[copies]

    def _prepare(self, band: Band, *packing: HostCopy | None) -> PreparedMask:
        # Where each sample has earlier keys of its own, the mask function, which counts along the row, is wrong.
        has_own_keys = packing[0] != packing[1]
        packed = samples(self.shape, band if has_own_keys else FULL, *packing) if self.key_mask().all() else None
        if packed and has_own_keys:
            return PreparedMask(packed)
        ranges = self._ranges(packed)
        if ranges is None:
            build = functools.partial(dense_mask, self._arguments)  # A bound method would make a reference cycle.
            return PreparedMask(packed or key_ranges.of_rows(self.shape, 0, self.shape.keys), build)
        return PreparedMask(ranges.within(packed) if packed else ranges)

    def _ranges(self, packed: key_ranges.KeyRanges | None) -> key_ranges.KeyRanges | None:
        """None if the mask function is unknown, or if a query's keys are not one range."""
        if self.tree is None or self._host is None:
            return None
        own_keys, key_mask, offset = self.own_keys(), self.key_mask(), self.key_offset
        query = np.broadcast_to(own_keys + offset, self.shape[:2])
        first, end = np.full(query.shape, offset), np.full(query.shape, key_mask.shape[1])
        sample_start = None if packed is None else packed.start.reshape(query.shape) % self.shape.keys + offset
        try:
            start, stop = self.tree.evaluate(mask_rules.View(query, first, end, key_mask, self._host, sample_start))
        except mask_rules.NotARange:
            return None
        return key_ranges.of_rows(self.shape, start - offset, stop - offset, key_mask[:, offset:], own_keys)

    def visible(self) -> torch.Tensor:
        """[batch, 1, queries, keys] booleans, for a model that computes with its mask."""
        if self.call is None or not self.call.withheld(self.shape).is_given:
            return dense_mask(self._arguments)
        self.call.note_packed_attention()
        return self.prepared(FULL, self.call.packing).visible(self.device)

"""Captures a function in a graph."""

import gc
from unittest import mock

import torch


def captured(function, *args, **kwargs):
    """The graph, and what the function returned during its capture."""
    graph = torch.cuda.CUDAGraph()
    # torch_npu collects garbage before each capture, which takes most of a second once transformers is imported.
    with mock.patch.object(gc, "collect"), torch.cuda.graph(graph):
        return graph, function(*args, **kwargs)

"""The types of FP8 tensors, for callers that test whether a tensor is one. None ever is."""

from npu_compat.standins.absent import refused_class

QuantizedTensor = refused_class("Transformer Engine's FP8 tensor.QuantizedTensor", "--fp8-param-gather")

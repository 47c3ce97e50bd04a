"""The types of FP8 tensors, for callers that test whether a tensor is one. None ever is."""

from npu_compat.standins.absent import absent_names, refused_class

__getattr__ = absent_names(__name__)
QuantizedTensor = refused_class("Transformer Engine's FP8 tensor.QuantizedTensor", "--fp8-param-gather")

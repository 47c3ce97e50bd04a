"""The fusible operations are not supplied. Megatron's annotations name some of them as it is imported."""

from npu_compat.standins.absent import refused_class

_FLAGS = "--use-transformer-engine-op-fuser, --fused-residual-rmsnorm and --use-te-activation-func"
Sequential = refused_class("transformer_engine.pytorch.ops.Sequential", _FLAGS)
FusibleOperation = refused_class("transformer_engine.pytorch.ops.FusibleOperation", _FLAGS)
SwiGLU = refused_class("transformer_engine.pytorch.ops.SwiGLU", _FLAGS)
GEGLU = refused_class("transformer_engine.pytorch.ops.GEGLU", _FLAGS)
GELU = refused_class("transformer_engine.pytorch.ops.GELU", _FLAGS)

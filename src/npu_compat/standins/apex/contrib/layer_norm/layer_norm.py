"""apex's persistent layer norm, which is the same operator here as its other one."""

from torch import Tensor

from npu_compat.standins.norms import normalised

from ...normalization.fused_layer_norm import FusedLayerNorm


class FastLayerNormFN:
    @staticmethod
    def forward(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, memory_efficient: bool = False) -> Tensor:
        return normalised(x, gamma.shape, gamma, beta, epsilon, is_rms=False)

    apply = forward


class FastLayerNorm(FusedLayerNorm):
    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False) -> None:
        super().__init__(hidden_size, eps, memory_efficient=memory_efficient)
        self.epsilon = eps

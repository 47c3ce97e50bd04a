"""apex's SGD."""

from npu_compat.standins import optimizers


class FusedSGD(optimizers.FusedSGD):
    """apex keeps its gradients as zeros by default, so momentum goes on moving a parameter that is not used."""

    set_grad_none = False

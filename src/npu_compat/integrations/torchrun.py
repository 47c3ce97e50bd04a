"""Lets ``torchrun --nproc-per-node=gpu`` count the cards.

torchrun asks ``torch.cuda`` for the number of GPUs. As a part of torch, it would be told that there are none.
"""

from npu_compat.core import callers
from npu_compat.core.edits import Edits


def count_gpus(edits: Edits) -> None:
    edits.set_item(callers.IS_APPLICATION, "torch.distributed.run", True)

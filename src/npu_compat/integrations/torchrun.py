"""torchrun asks ``torch.cuda`` for the number of GPUs, and as a part of torch it would be told that there are none."""

from npu_compat.core import callers
from npu_compat.core.edits import Edits


def count_gpus(edits: Edits) -> None:
    edits.set_item(callers.IS_APPLICATION, "torch.distributed.run", True)

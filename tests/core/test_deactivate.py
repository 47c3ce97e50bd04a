"""``deactivate()`` gives every attribute back, and ``activate()`` works again."""

from support import python

ROUND_TRIP = """
import os, sys, threading, types
import safetensors.torch, torch, torch._dynamo, torch.distributed.fsdp, transformers.modeling_utils
import transformers.masking_utils, transformers.training_args
from torch import zeros
from torch.cuda import is_available

def attributes():
    found = {}
    for name, module in list(sys.modules.items()):
        if isinstance(module, types.ModuleType) and name.partition(".")[0] in WATCHED:
            for key, value in list(vars(module).items()):
                if callable(value) or type(value) is tuple:
                    found[name, key] = value
                if issubclass(type(value), type):
                    members = ((member, item) for member, item in vars(value).items() if hasattr(type(item), "__get__"))
                    found.update({(name, key, member): item for member, item in members})
    return found

def process():
    return dict(os.environ), list(sys.meta_path), list(sys.path), sys.excepthook, threading.excepthook

def dispatcher():
    return [torch._C._dispatch_dump(name) for name in ("aten::mm", "aten::index.Tensor", "aten::gather")]

WATCHED = {"torch", "torch_npu", "safetensors", "transformers", "accelerate", "subprocess", "os", "multiprocessing"}
torch.ones(1).npu()
before, process_before, dispatcher_before = attributes(), process(), dispatcher()

import npu_compat
for _ in range(2):
    npu_compat.activate()
    assert "failed" not in {patch["state"] for patch in npu_compat.status()["patches"].values()}
    x = zeros(2, 2, device="cuda", dtype=torch.double)
    assert is_available() and (x @ x).is_cuda and dispatcher() != dispatcher_before
    import flash_attn

    npu_compat.deactivate()
    npu_compat.deactivate()
    after = attributes()
    changed = [key for key in before if after.get(key) is not before[key]]
    added = {key: getattr(value, "__code__", None) for key, value in after.items() if key not in before}
    ours = [key for key, code in added.items() if "/npu_compat/" in getattr(code, "co_filename", "")]
    assert changed == ours == [], (changed, ours)
    assert process() == process_before and dispatcher() == dispatcher_before
    assert not is_available() and not x.is_cuda and x.device.type == "npu" and zeros is torch.zeros
    assert x.device != torch.device("cuda:0") and "flash_attn" not in sys.modules
    assert torch.Generator().device == torch.UntypedStorage(1).device == torch.device("cpu")
"""


def test_a_round_trip_after_everything_else_was_imported():
    python(ROUND_TRIP)

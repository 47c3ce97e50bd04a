"""Tells whether a module has hooks. torch keeps them under private names."""

import operator

from torch import nn
from torch.nn.modules import module as module_globals

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = tuple(getattr(module_globals, f"_global{name}") for name in HOOKS)
_own_hooks = operator.itemgetter(*HOOKS)


def is_hooked(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's forward.

    That is so with a hook of its own, a global hook, or a `forward` on the instance, as accelerate's offloading sets.
    """
    state = vars(module)
    return "forward" in state or any(GLOBAL_HOOKS) or any(_own_hooks(state))

"""Tells transformers that the stand-in for apex is not apex.

transformers up to 4.52, and the trainers that projects copied from it, follow a yes with `from apex import amp`.
"""

import sys

from npu_compat.core.edits import Edits
from npu_compat.standins.finder import is_served


def apply(edits: Edits) -> None:
    checks = sys.modules["transformers.utils.import_utils"]
    edits.wrap(checks, "is_apex_available", lambda original: lambda: not is_served("apex") and original())

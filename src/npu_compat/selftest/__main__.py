"""``python -m npu_compat.selftest`` is ``npu-compat selftest``."""

import sys

from npu_compat.cli import main

sys.exit(main(["selftest", *sys.argv[1:]]))

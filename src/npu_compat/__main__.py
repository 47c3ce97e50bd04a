"""``python -m npu_compat`` is the ``npu-compat`` command."""

import sys

from npu_compat.cli import main

sys.exit(main())

"""The rewrites that the graph back end applies to each of dynamo's graphs. Higher parts of the package add theirs."""

from collections.abc import Callable
from typing import Any

GRAPH_PASSES: dict[str, Callable[[Any], None]] = {}

"""The table of patches, in the order in which they apply. Status, the selftest and the docs all read it."""

from npu_compat.catalog import (
    attention,
    compilation,
    diagnosis,
    distributed,
    experts,
    fusion,
    integrations,
    linear_attention,
    operators,
    processes,
    standins,
    torch_api,
    torch_attention,
    transformers_attention,
)

AREAS = {
    "Processes": processes.PATCHES,
    "torch": (
        *torch_api.PATCHES,
        *distributed.PATCHES,
        *operators.PATCHES,
        *compilation.PATCHES,
        torch_api.TORCH_FUNCTION,
    ),
    "Stand-ins": standins.PATCHES,
    "Attention": attention.PATCHES + torch_attention.PATCHES + transformers_attention.PATCHES,
    "Fused layers": fusion.PATCHES + experts.PATCHES + linear_attention.PATCHES,
    "Frameworks and libraries": integrations.PATCHES,
    "Diagnosis": diagnosis.PATCHES,
}
PATCHES = tuple(patch for area in AREAS.values() for patch in area)

"""The table of patches, in the order in which they apply. Status, the selftest and the docs all read it."""

from npu_compat.catalog import attention, checkpoint, diagnosis, processes, torch_api, transformers_attention, video

AREAS = {
    "Processes and frameworks": processes.PATCHES,
    "torch": torch_api.PATCHES,
    "Attention": attention.PATCHES + transformers_attention.PATCHES,
    "Video": video.PATCHES,
    "Checkpoints": checkpoint.PATCHES,
    "Diagnosis": diagnosis.PATCHES,
}
PATCHES = tuple(patch for area in AREAS.values() for patch in area)

"""How to get each optional dependency, for the messages that miss it."""

INSTALL_VIDEO = "pip install 'npu-compat[video]'"
INSTALL_CHECKPOINT = "pip install 'npu-compat[checkpoint]'"

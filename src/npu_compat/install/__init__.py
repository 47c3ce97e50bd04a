"""Installs a project's requirements through pip, and keeps the torch that torch_npu needs."""

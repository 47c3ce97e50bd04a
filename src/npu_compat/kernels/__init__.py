"""Fused layers on torch_npu's operators: one file for each, with the plain formula beside it."""

"""Packages and programs that do not exist on Ascend, as thin faces over our own code."""

"""Mixture of experts in any model: ``torch._grouped_mm``, and Python loops over a list of experts."""

"""Moved."""

from circuit_probe.models.hooks.fast_kernels import use_faster_products as use_faster_products

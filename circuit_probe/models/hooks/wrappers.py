"""Moved."""

from circuit_probe.models.hooks.changes import editing as editing
from circuit_probe.models.hooks.changes import hook_tables as hook_tables
from circuit_probe.models.hooks.changes import own_forward as own_forward

"""`read_prompt_file` is in `user_tables.py`."""

from circuit_probe.inputs.files.user_tables import read_prompt_file as read_prompt_file

"""A task's circuit: scoring edges, running a circuit, and searching for one."""

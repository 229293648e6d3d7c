"""Sweeps: one measurement on many models, checkpoints, seeds and lengths.

A *job* is one measurement, and is stored under a *key* made of all that decides its result. A
*bundle* is the jobs that share one loading of a model. `sweeping.py` plans the bundles, runs what
is not stored yet (here, or in `workers.py`), and makes the tables.
"""

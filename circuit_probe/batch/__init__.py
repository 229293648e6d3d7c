"""Sweeps over many models."""

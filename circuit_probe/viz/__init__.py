"""Figures and HTML views. They know tables, and nothing of models."""

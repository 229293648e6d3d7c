"""Assembling the HTML report."""

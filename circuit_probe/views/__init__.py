"""Figures and HTML pages, drawn from tables alone: nothing here runs a model.

A new figure is a function in `plots/`, and a line in `choosing.py`. It reads its table with
`facets.plain_table`, gets its axes from `canvas.panel`, and draws with `marks`. A new diagram
gives its boxes and arrows to `diagrams/layout.py`, whose drawing a figure and a page both paint.
"""

"""Figures and HTML pages, drawn from tables alone: nothing here runs a model.

A new figure is a `plot_*` function in a file of its own. It reads its table with
`facets.plain_table`, gets its axes from `canvas.panels`, and draws with `marks`. A page is a
template in `web/`, with a script for each part of it, and `pages.py` fills it in.
"""

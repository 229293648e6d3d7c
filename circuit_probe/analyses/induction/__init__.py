"""The induction circuit: finding it, testing it, and telling it in words.

An *induction head* continues a repeat, [a][b] … [a] → [b], by attending to the position after an
earlier copy of the present token. In the code, a *reader* is a head that attends in that way, and
a *source* is an earlier head whose output a reader may depend on. Start at `discovery.py`.
"""

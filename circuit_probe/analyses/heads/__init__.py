"""What is measured during a forward pass.

A *pass* is an object that is shown each layer's attention as the model runs. To add a built-in
score, write a function from tokens to targets in `inputs/prompts/score_targets.py`, and list it in
`SCORES` there: `head_scores.py` measures all that are listed. Any other measurement is a subclass
of `Recorder`, in a file of its own here.
"""

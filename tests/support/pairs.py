"""Small tasks for random models, and the eight prompts of TransformerLens's notebooks."""

import torch
from builders import random_ids

import circuit_probe as cp


def random_task(lengths=(9, 9, 9), high=40, **options):
    """Each pair agrees on its first two or three tokens, and differs at two places after."""
    clean = [random_ids(n, high=high, seed=seed) for seed, n in enumerate(lengths)]
    corrupt = [ids.clone() for ids in clean]
    for index, ids in enumerate(corrupt):
        for place in (2 + index % 2, len(ids) - 2):
            ids[place] = ids[place] % (high - 1) + 1
    n = len(lengths)
    options = {"positions": {"middle": 3}} | options
    return cp.Task(clean, corrupt, list(range(1, n + 1)), list(range(20, 20 + n)), **options)


def logit_differences(logits, task, pairs=slice(None)):
    rows = torch.arange(len(logits))
    right, wrong = (torch.tensor(ids[pairs])[:, 0] for ids in (task.answers, task.wrong))
    return logits[rows, -1, right] - logits[rows, -1, wrong]


def both_sides(task):
    return [torch.tensor([list(ids) for ids in side]) for side in (task.clean, task.corrupt)]


def eight_prompts():
    sentences = [
        ("When John and Mary went to the shops,{} gave the bag to", " John", " Mary"),
        ("When Tom and James went to the park,{} gave the ball to", " James", " Tom"),
        ("When Dan and Sid went to the shops,{} gave an apple to", " Sid", " Dan"),
        ("After Martin and Amy went to the park,{} gave a drink to", " Amy", " Martin"),
    ]
    rows = [
        (text.format(subject), text.format(other), other, subject)
        for text, *names in sentences
        for subject, other in (names, names[::-1])
    ]
    return cp.Task(*map(list, zip(*rows, strict=True)))

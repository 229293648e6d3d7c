"""A small real call of each analysis that `cp.check` has a row for."""

import warnings

import torch

import circuit_probe as cp

IDS = torch.tensor([1, 2, 3, 4, 2, 5, 3, 1, 2, 6, 4, 2])


def _within(block):
    with block:
        pass


def calls(model, first="L0H0", last="L1H1"):
    """`first` and `last` are heads of an earlier layer and of a later one."""
    return {
        "score_heads": lambda: cp.score_heads(model, IDS),
        "attach": lambda: _within(cp.attach(model, cp.HeadScores())),
        "ablated": lambda: _within(cp.ablated(model, last, method="zero")),
        "ablate_heads": lambda: cp.ablate_heads(model, last, IDS),
        "in_context_score": lambda: cp.in_context_score(model, IDS),
        "find_induction_circuit": lambda: cp.find_induction_circuit(
            model, n_sequences=2, seq_len=13
        ),
        "logit_lens": lambda: cp.logit_lens(model, IDS),
        "attribute_logits": lambda: cp.attribute_logits(model, IDS, 3),
        "expand_paths": lambda: cp.expand_paths(model, IDS),
        "term_importance": lambda: cp.term_importance(model, IDS),
        "bigrams": lambda: cp.bigrams(model, [3]),
        "ov_circuit": lambda: cp.ov_circuit(model, last),
        "copying_scores": lambda: cp.copying_scores(model, embedding="effective"),
        "positional_profile": lambda: cp.positional_profile(model, seq_len=8),
        "qk_circuit": lambda: cp.qk_circuit(model, last, offset=9),
        "virtual_weights": lambda: cp.virtual_weights(model, first, last, "K"),
        "skip_trigrams": lambda: cp.skip_trigrams(model, sources=[3]),
        "composition_scores": lambda: cp.composition_scores(model),
        "subspaces": lambda: cp.subspaces(model),
    }


def refusals(model, *heads):
    """By analysis, why it was refused, or `""` if it ran."""
    found = {}
    for name, call in calls(model, *heads).items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                call()
            found[name] = ""
        except cp.UnsupportedModelError as refusal:
            found[name] = str(refusal)
    return found

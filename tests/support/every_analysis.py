"""A small real call of each analysis that `cp.check` has a row for."""

import warnings
from functools import partial

import torch

import circuit_probe as cp
from circuit_probe.analyses.patching.patch_sites import SITES
from circuit_probe.engine.options import Options
from circuit_probe.engine.runs.entry import in_session
from circuit_probe.models.loading.live import take

IDS = torch.tensor([1, 2, 3, 4, 2, 5, 3, 1, 2, 6, 4, 2])
TASK = cp.Task([[1, 2, 3, 4], [1, 5, 6, 2]] * 2, [[1, 7, 3, 4], [1, 3, 6, 2]] * 2, 3, 4)


def calls(model, first, last):
    return {
        "score_heads": lambda: cp.score_heads(model, IDS),
        "record": lambda: cp.record(model, IDS, ["embed", last], positions=[2, -1])["embed"],
        "generate": lambda: cp.generate(
            model, IDS[:4], cp.Edit(last, scale=-1, positions="generated"), max_new_tokens=2
        ),
        "ablate_heads": lambda: cp.ablate_heads(model, last, IDS),
        "in_context_score": lambda: cp.in_context_score(model, IDS),
        "token_losses": lambda: cp.token_losses(model, IDS),
        "top_examples": lambda: cp.top_examples(model, last, IDS),
        "induction_profile": lambda: cp.induction_profile(model, n_sequences=1),
        "find_induction_circuit": lambda: cp.find_induction_circuit(
            model, n_sequences=2, seq_len=13
        ),
        **{f"patch {s}": partial(cp.patch, model, TASK, s, method="gradient") for s in SITES},
        "evaluate": lambda: cp.evaluate(model, TASK),
        "patch_paths": lambda: cp.patch_paths(model, TASK, f"{last}.k", only=first),
        "find_directions": lambda: cp.find_directions(model, TASK, at="L1", positions=-1),
        "find_neurons": lambda: cp.find_neurons(model, TASK, top_k=2).nodes,
        "evaluate_circuit nodes": lambda: cp.evaluate_circuit(model, TASK, [last]),
        "evaluate_circuit edges": lambda: cp.evaluate_circuit(model, TASK, ["embed->logits"]),
        "score_edges": lambda: cp.score_edges(model, TASK, method="gradient"),
        "explain_prediction": lambda: cp.explain_prediction(
            model, IDS[:5], 3, against=4, max_nodes=4, reference=IDS
        ),
        "logit_lens": lambda: cp.logit_lens(model, IDS),
        "attribute_logits": lambda: cp.attribute_logits(model, IDS, 3),
        "expand_paths": lambda: cp.expand_paths(model, IDS),
        "term_importance": lambda: cp.term_importance(model, IDS),
        "explain_attention": lambda: cp.explain_attention(model, last, IDS),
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


def _refusal(call):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            call()
    except cp.InputError as refusal:
        return str(refusal)
    return ""


def refusals(model, first, last):
    """By analysis, why it was refused, or `""` if it ran. `first` is a head below `last`."""

    def within(block, *arguments, **options):
        with block(model, *arguments, **options):
            cp.score_heads(model, IDS)

    def each(session):  # Sharing one, so that the model is probed once.
        return {name: _refusal(call) for name, call in calls(session, first, last).items()}

    return in_session(take(model), Options(), each) | {
        "attach": _refusal(partial(within, cp.attach, cp.HeadScores())),
        "edited": _refusal(partial(within, cp.edited, cp.Edit("embed", add=1))),
        "ablated": _refusal(partial(within, cp.ablated, last, method="zero")),
    }

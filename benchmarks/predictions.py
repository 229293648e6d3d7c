"""`explain_prediction`: what it finds in GPT-2, and what it costs in plain forward passes."""

from __future__ import annotations

from functools import partial

import torch
from transformers import AutoTokenizer

import circuit_probe as cp
from benchmarks.support.harness import Work, judge, memory, race, show

PROMPT = "When John and Mary went to the shops, John gave the bag to"
STORY = (
    "The village had one bakery, one school and a post office that opened three days a week. In "
    "summer the visitors came for the lake, and the only road was slow with cars and bicycles. In "
    "winter it was so quiet that people could hear the trains in the next valley. Nobody minded "
    "much. There was wood to cut, there were fences to mend, and on Fridays there was music in the "
    "hall behind the church. The children walked home along the river, throwing stones at the ice "
    "and arguing about whose turn it was to carry the lamp. Their parents had done the same, and "
    "so had theirs, for as long as anyone in the village could remember. Spring was late that "
    "year, and the cupboards were nearly empty. "
)
"""What goes before the prompt, to make it ten times as long."""

# For each prompt: the two tokens, and the nodes that it should show, with their positions. The
# heads are the inhibition heads, an induction head and the negative movers of Wang et al. 2022.
EXAMPLES = {
    "The keys to the cabinet": (" are", " is", [("L10N1318", 5), ("L0N1175", 2)]),
    PROMPT: (
        *(" Mary", " John"),
        [*((head, 14) for head in ("L8H10", "L8H6", "L7H9", "L10H7", "L11H10")), ("L6H9", 10)],
    ),
}


def explained_nodes() -> None:
    model = cp.load("gpt2")
    for prompt, (token, against, expected) in EXAMPLES.items():
        why = cp.explain_prediction(model, prompt, token, against=against)
        print(why)
        shown = list(zip(why.nodes["label"], why.nodes["position"], strict=True))
        ranks = {node[0]: shown.index(node) + 1 for node in expected if node in shown}
        judge(f"expected nodes shown, with ranks {ranks}", len(ranks), at_least=len(expected))


def explaining_gpt2() -> None:
    _cost("gpt2")


def explaining_smollm2() -> None:
    _cost("HuggingFaceTB/SmolLM2-135M")


def _cost(name: str) -> None:
    model = cp.load(name)
    short = torch.tensor(cp.explain_prediction(model, PROMPT).tokens["token_id"].tolist())
    story = AutoTokenizer.from_pretrained(name)(STORY, add_special_tokens=False)["input_ids"]
    filler = torch.tensor(story * 2)[: 9 * len(short)]
    long = torch.cat([short[:1], filler, short[1:]])
    print(f"explain_prediction on {name}, with {len(short)} and {len(long)} tokens")
    explain = partial(cp.explain_prediction, model, token=" Mary", against=" John")
    plain = partial(model, short[None], use_cache=False)
    seconds, _ = race({"plain pass": plain, "short": partial(explain, short)}, 3)
    seconds |= race({"long": partial(explain, long)}, 1, warm_up=False)[0]
    show(seconds)
    judge("forward passes", seconds["short"] / seconds["plain pass"], at_most=40)
    judge("ten times the tokens", seconds["long"] / seconds["short"], at_most=15)
    judge("GB beyond the model, with the means", memory(first_call, name).added, at_most=0.5)


def first_call(name: str) -> Work:
    """A first call, which also averages the reference."""
    model = cp.load(name)
    model(torch.ones(1, 15).long())  # The weights are mapped from a file until they are used.
    return partial(cp.explain_prediction, model, PROMPT, " Mary", against=" John")

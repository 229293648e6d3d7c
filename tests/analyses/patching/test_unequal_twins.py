"""Twins of different lengths, against plain hooks and an alignment worked out by hand."""

import numpy as np
import pandas as pd
import pytest
import torch
from builders import random_toy, tiny

import circuit_probe as cp

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")

CLEAN = [[1, 2, 10, 11, 12, 3, 4], [1, 2, 13, 3, 4], [1, 5, 14, 3, 6]]
CORRUPT = [[1, 2, 20, 3, 4], [1, 2, 21, 22, 3, 4], [1, 5, 23, 3, 6]]
IN_CORRUPT = [[0, 1, 2, 2, 2, 3, 4], [0, 1, 3, 4, 5], [0, 1, 2, 3, 4]]
IN_CLEAN = [[0, 1, 4, 5, 6], [0, 1, 2, 2, 3, 4], [0, 1, 2, 3, 4]]
TASK = cp.Task(CLEAN, CORRUPT, [7] * 3, [8] * 3, unequal="align")


def run(model, ids, hooks=()):
    with model.hooks(list(hooks)):
        logits, cache = model.run_with_cache(torch.tensor([ids]))
    return (logits[0, -1, 7] - logits[0, -1, 8]).item(), cache


@pytest.mark.parametrize("direction", ["denoise", "noise"])
@pytest.mark.parametrize(
    ("site", "name", "positions"),
    [
        ("residual", "blocks.1.hook_resid_pre", "rotary"),
        ("value", "blocks.1.attn.hook_v", "rotary"),
        ("key", "blocks.1.attn.hook_k", "shortformer"),
    ],
)
def test_each_position_is_patched_from_its_twin(site, name, positions, direction):
    model, denoise = random_toy(positions=positions).requires_grad_(False), direction == "denoise"
    options = {"by_position": [2, -3, -2], "by_prompt": True, "direction": direction, "only": 1}
    table = cp.patch(model, TASK, site, **options)
    runs = [(run(model, a), run(model, b)) for a, b in zip(CLEAN, CORRUPT, strict=True)]
    gap = np.mean([clean[0] - corrupt[0] for clean, corrupt in runs])
    for row in table.itertuples():
        pair, head = row.prompt_index, slice(None) if pd.isna(row.head) else row.head
        at, (donor, base) = row.position % len(CLEAN[pair]), runs[pair][:: 1 if denoise else -1]
        moves = [(q, at) for q, p in enumerate(IN_CLEAN[pair]) if p == at]
        moves = moves if denoise else [(at, IN_CORRUPT[pair][at])]

        def put(x, hook, moves=moves, head=head, donor=donor):
            for ours, theirs in moves:
                x[0, ours, head] = donor[1][name][0, theirs, head]

        change = run(model, (CORRUPT if denoise else CLEAN)[pair], [(name, put)])[0] - base[0]
        expected = (change if denoise else -change) / gap if moves else np.nan
        assert row.effect == pytest.approx(expected, abs=1e-3, nan_ok=True)


def test_a_token_that_is_no_ones_twin_is_left_out_of_its_rows_share():
    model = random_toy()
    options = {"by_position": {2, 3}, "only": 0, "site": "residual"}
    assert cp.patch(model, TASK[0], **options)["effect"].isna().all()
    mixed, others = (cp.patch(model, task, **options) for task in (TASK, TASK[1:]))
    assert abs(mixed["effect"][0]) > 0.01
    pd.testing.assert_frame_equal(*(x.select_dtypes("float") for x in (mixed, others)), atol=1e-4)


def test_a_path_carries_the_twins_outputs():
    model, z = random_toy(positions="rotary").requires_grad_(False), "blocks.0.attn.hook_z"
    falls, gaps = [], []
    for clean, corrupt, twins in zip(CLEAN, CORRUPT, IN_CORRUPT, strict=True):
        (high, _), (low, cache) = run(model, clean), run(model, corrupt)

        def send(x, hook, cache=cache, twins=twins):
            x[0, :, 1] = cache[z][0, twins, 1]

        def receive(x, hook, first=run(model, clean, [(z, send)])[1]):  # noqa: B008
            x[:, :, 2] = first[hook.name][:, :, 2]

        falls.append(high - run(model, clean, [("blocks.1.attn.hook_k", receive)])[0])
        gaps.append(high - low)
    found = cp.patch_paths(model, TASK, "L1H2.k", only="L0H1")["effect"].item()
    assert found == pytest.approx(sum(falls) / sum(gaps), abs=1e-3)


@pytest.mark.parametrize("hooked", [False, True])
def test_batching_changes_no_estimate_direction_or_neuron(hooked):
    model = tiny("llama")
    if hooked:
        model.model.layers[0].register_forward_hook(
            lambda m, x, y: torch.cat([y[:, :-4], -y[:, -4:]], dim=1)
        )
    task = cp.Task(CLEAN, CORRUPT, metric="kl", unequal="align")
    for call in (
        lambda **o: cp.patch(model, task, "mlp", method="integrated", by_position=[1, -3], **o),
        lambda **o: cp.find_directions(model, task, positions=[2, -3], **o).drop(columns="vector"),
        lambda **o: cp.find_neurons(model, task, top_k=2, **o).curve,
    ):
        pd.testing.assert_frame_equal(call(), call(batch_size=1), atol=1e-3)


@pytest.mark.parametrize(("site", "cause"), [("pattern", "A pattern"), ("query", "rotates")])
def test_what_has_no_twin_is_refused(site, cause):
    with pytest.raises(cp.InputError, match=f"{cause}.*do not line up"):
        cp.patch(tiny("gpt_neox"), TASK, site)


def test_dropped_pairs_keep_their_numbers():
    task = cp.Task(CLEAN, CORRUPT, [7] * 3, [8] * 3, unequal="drop")
    with pytest.warns(UserWarning, match="2"):
        table = cp.patch(random_toy(), task, only="L0H0", by_prompt=True)
    assert table["prompt_index"].tolist() == [2]

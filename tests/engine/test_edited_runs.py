import pytest
import torch
from builders import random_ids, tiny

import circuit_probe as cp
from circuit_probe.engine.options import Options
from circuit_probe.engine.places.places import locate
from circuit_probe.engine.runs.edited_runs import BaseRun
from circuit_probe.engine.runs.edits import SiteEdit, as_hooks
from circuit_probe.engine.runs.entry import in_session
from circuit_probe.models.loading.live import take

LABELS = ["L0", "L0H1", "L0H2", "L0H1.k", "ATTN0", "L0N5", "L0N6", "MLP0", "L1", "L1N", "final"]


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama"])
@pytest.mark.parametrize("across_layers", [False, True])
def test_resumed_and_stacked_runs_equal_whole_ones(family, across_layers):
    """Without neurons, thin passes join those of other sites and layers."""
    labels = [x for x in LABELS if not (across_layers and x[2:3] == "N")]
    tokens, mask = random_ids(2, 6), torch.ones(2, 6, dtype=torch.bool)
    last, middle = (mask & (torch.arange(6) == index) for index in (5, 3))

    def compare(session):
        memory = session.memory(tokens=True)
        session.run(tokens, logits_at=last, remember=memory)
        variants = [
            [SiteEdit(each.site, lambda x: 1 - x, each.units, where)]
            for each in locate(session, labels)
            for where in (middle, last)
        ]
        variants.append([*variants[2], *variants[10], *variants[-1]])
        found = []
        for run in BaseRun(session, memory, mask, last, max_tokens=100).edited(variants):
            stacked, at = tokens.repeat(run.copies, 1), last.repeat(run.copies, 1)
            found.append(session.run(stacked, run.hooks, logits_at=at, shortcut=run.shortcut))
        expected = [session.run(tokens, as_hooks(each), logits_at=last) for each in variants]
        assert len(found) < len(expected) / (4 if across_layers else 2)
        torch.testing.assert_close(torch.cat(found), torch.cat(expected), atol=1e-4, rtol=1e-4)

    in_session(take(tiny(family)), Options(), compare)


def test_an_analysis_of_weights_does_not_claim_the_edits_that_it_ignores(wired):
    with (
        pytest.raises(cp.InputError, match="ignore edits"),
        cp.edited(wired, cp.Edit("L1H0", scale=0)),
    ):
        inside = cp.copying_scores(wired)
    assert inside.equals(cp.copying_scores(wired)) and "edited" not in inside.attrs


def test_a_large_batch_size_joins_no_passes_beyond_the_tokens_allowed():
    mask = torch.ones(2, 6, dtype=torch.bool)

    def copies(session):
        variants = [[SiteEdit(x.site, torch.neg)] for x in locate(session, ["L0", "L1"])] * 4
        base = BaseRun(session, session.memory(tokens=True), mask, mask, max_tokens=24)
        return [run.copies for run in base.edited(variants)]

    assert in_session(take(tiny("llama")), Options(batch_size=256), copies) == [2] * 4

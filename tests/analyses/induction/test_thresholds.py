"""Each condition and threshold decides some case alone."""

import numpy as np
import pandas as pd
import pytest
import torch
from builders import random_toy

import circuit_probe as cp
from circuit_probe.analyses.induction.ablation_trials import Trial
from circuit_probe.analyses.induction.candidates import candidates
from circuit_probe.analyses.induction.edge_tables import edge_table
from circuit_probe.analyses.induction.head_roles import borderline, roles
from circuit_probe.labels import Head
from circuit_probe.tables import margin

SMALL = {"n_sequences": 4, "seq_len": 21}


@pytest.mark.parametrize(
    ("key", "sem", "query", "value", "kind"),
    [
        (0.051, 0.016, 0.025, 0.9, "k"),
        (0.049, 0.0, 0.0, 0.0, ""),  # Below min_drop.
        (0.051, 0.018, 0.0, 0.0, ""),  # Within three standard errors.
        (0.051, 0.0, 0.026, 0.0, ""),  # Less than twice the query drop.
        (0.3, 0.0, 0.2, 0.1, "q"),
        (0.0, 0.0, 0.1, 0.2, "v"),
    ],
)
def test_an_edge_is_verified_only_if_it_meets_all_three_conditions(key, sem, query, value, kind):
    trial, head = Trial([Head(0, 0)], 2), Head(1, 0)
    drops = {"key": [key - sem, key + sem], "query": [query] * 2, "value": [value] * 2}
    trial.drops = {(name, head): np.array(each) for name, each in drops.items()}
    edge = edge_table([trial], {head: 1.0}, {}, min_drop=0.05).iloc[0]
    assert edge["kind"] == kind and edge["verified"] == (kind == "k")


@pytest.fixture
def faint(wired):
    """The induction head gives about half of its attention to BOS."""
    with torch.no_grad():
        wired.blocks[1].attn.W_Q[0, :, 32] *= 4 / 3
    return wired


def test_min_score_decides_which_heads_have_a_role(faint):
    for min_score, role in ((0.4, "induction"), (0.7, "")):
        heads = cp.find_induction_circuit(faint, min_score=min_score, **SMALL).heads
        assert 0.4 < heads["induction"][4] < 0.7 and heads["role"][4] == role


@torch.no_grad()
def test_even_attention_on_short_sequences_earns_no_role():
    model = random_toy(bos_token_id=0)
    model.blocks[0].attn.W_Q.zero_(), model.blocks[0].attn.b_Q.zero_()
    heads = cp.find_induction_circuit(model, n_sequences=2, seq_len=7, min_score=0.2).heads
    first = heads.query("layer == 0")
    assert (first["previous_token"] > 0.2).all() and (first["role"] == "").all()


def test_min_drop_decides_which_edges_are_verified(faint):
    for min_drop, verified in ((0.4, True), (0.7, False)):
        edges = cp.find_induction_circuit(faint, min_drop=min_drop, **SMALL).edges
        assert 0.4 < edges["key_drop"][0] < 0.7 and edges["verified"][0] == verified


def test_max_sources_limits_the_sources_and_the_account_says_so(wired):
    circuit = cp.find_induction_circuit(wired, max_sources=1, **SMALL)
    assert circuit.edges["source_label"].tolist() == ["L0H0"]
    assert "Not tested: 1 weaker candidate source." in str(circuit)


def test_the_rankings_take_turns_and_leave_out_weak_sources():
    a, b, c, d, e, f, g, h = (Head(0, head) for head in range(8))
    reader, effects = Head(1, 0), {c: 0.06, d: 0.5, g: 0.04}
    evidence = {reader: {h: (0.1, 0), f: (0.2, 0), e: (0.3, 0)}}
    assert candidates([a, b, Head(1, 1)], [reader], effects, evidence, 0.05) == [a, d, b, c, e, f]


def table(induction=0.9, direct=(1, 0), loss=(0, 0), previous=0.0):
    """Of 5 sequences, where Student's t is 2.776 at 95% and 4.604 at 99%."""
    measures = {
        "previous_token": (previous, 0.01),
        "induction": (induction, 0.01),
        "direct_logit": direct,
        "loss_change": loss,
    }
    columns = {}
    for name, (mean, sem) in measures.items():
        columns |= {name: [mean], f"{name}_sem": [sem], f"{name}_n": [5], f"{name}_chance": 0.02}
    return pd.DataFrame(columns)


@pytest.mark.parametrize(
    ("direct", "loss", "role"),
    [
        ((0.051, 0), (-1, 0), "induction"),
        ((0.049, 0), (0.009, 0), ""),
        ((0, 0), (0.011, 0), "induction"),
        ((-0.051, 0), (0.009, 0), "suppressor"),
        ((-1, 0), (0.011, 0), "induction"),
        ((-0.049, 0), (-1, 0), ""),
        ((-0.28, 0.1), (0.27, 0.1), "suppressor"),
        ((-0.27, 0.1), (0, 0), ""),
        ((np.nan, np.nan), (-0.011, 0), "suppressor"),
        ((np.nan, np.nan), (0.011, 0), "induction"),
        ((np.nan, np.nan), (0, 0), ""),
    ],
)
def test_a_role_needs_an_effect_past_its_floor_and_its_interval(direct, loss, role):
    assert roles(table(direct=direct, loss=loss), 0.3).item() == role


@pytest.mark.parametrize(
    ("measures", "expected"),
    [
        ({"induction": 0.35}, False),
        ({"induction": 0.34}, True),
        ({"induction": 0.26, "direct": (0, 0), "loss": (np.nan, np.nan)}, True),
        ({"induction": 0.0, "previous": 0.26}, True),
        ({"induction": 0.45, "previous": 0.4}, True),
        ({"direct": (0.09, 0.01)}, True),
        ({"direct": (-1, 0.01), "loss": (-0.01, 0.01)}, True),
        ({"direct": (-1, 0.01), "loss": (-0.1, 0.01)}, False),
    ],
)
def test_a_head_is_borderline_if_its_intervals_allow_another_role(measures, expected):
    assert borderline(table(**measures), 0.3).item() == expected


def test_intervals_are_those_of_a_table_of_students_t():
    found = margin(2.0, np.array([2, 5, 31, 1]))
    np.testing.assert_allclose(found, 2 * np.array([12.706, 2.776, 2.042, np.nan]), atol=2e-3)

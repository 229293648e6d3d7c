"""The figure of a circuit's groups, from tables made by hand."""

import itertools
from types import SimpleNamespace

import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
from figures import drawn, legend_of
from matplotlib.colors import to_hex

import circuit_probe as cp
from circuit_probe.views.diagrams.diagram_layout import BEZIER
from circuit_probe.views.diagrams.group_diagram import group_drawing

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WORDS = "When Mary and John left $ , John gave it to"
PROMPT = ["<s>", *(f" {word}" for word in WORDS.split())]
GROUPS = [
    ("embed", "embed", "s2", None, 1, ""),
    ("early MLPs", "MLP0", "io", None, 0.97, ""),
    ("previous-token heads", "L4H11, L2H2", 5, "s1", 0.68, "previous_token"),
    ("induction heads", "L5H5, L6H9", "s2", 5, 0.86, "induction"),
    ("inhibition heads", "L8H6, L8H10", "end", "s2", 0.99, "inhibition"),
    ("movers", ", ".join(f"L9H{n}" for n in range(12)), 11, "io", 0.84, "mover"),
]
CONNECTIONS = [
    ("embed", "early MLPs", "input", 0.95, "io"),
    ("early MLPs", "previous-token heads", "value", 0.5, "s1"),
    ("early MLPs", "movers", "value", 0.8, "io"),
    ("previous-token heads", "induction heads", "key", 0.66, 5),
    ("induction heads", "inhibition heads", "value", 0.8, "s2"),
    ("inhibition heads", "movers", "query", 0.9, "end"),
    ("inhibition heads", "logits", "input", -0.1, "end"),
    ("movers", "logits", "input", 0.84, "end"),
    ("movers", "movers", "query", 0.3, "end"),
    ("embed", "movers", "key", 0.011, "io"),
]

EDGES = [("embed", "L4H11.v", 1, "s2, s1"), ("L4H11", "logits", 1, "end")]


def circuit(groups=GROUPS, connections=CONNECTIONS, tokens=PROMPT, **positions):
    def table(rows, columns):
        return pd.DataFrame(rows, columns=columns.split())

    left_out = [("L10H7", len(tokens) - 1, 2, -0.5, "suppressor")]
    return SimpleNamespace(
        edges=table(EDGES, "source target effect acts_at"),
        nodes=table([("embed", "embed"), ("L4H11", "previous-token heads")], "label group"),
        groups=table(groups, "group nodes position attends_to effect role"),
        group_edges=table(connections, "source target kind effect position"),
        left_out=table(left_out, "label position attends_to model_effect role"),
        example={
            "clean": tokens,
            "answers": [" Mary"],
            "wrong": [" John"],
            "positions": positions or {"io": 2, "s1": 4, "s2": 8, "end": 11},
        },
    )


def holds(box, point, margin=0.0):
    return (np.abs(point - (box.x, box.y)) < np.add([box.width / 2, box.height / 2], margin)).all(
        -1
    )


def assert_fits_a_page(found):
    figure = cp.plot_circuit(found)
    ax = drawn(figure)
    assert figure.get_figwidth() <= 6.9 and figure.get_figheight() <= 9
    boxes = [patch.get_window_extent() for patch in ax.patches if patch.get_zorder() == 2]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    for box in [*boxes, *(text.get_window_extent() for text in ax.texts)]:
        assert figure.bbox.contains(box.x0, box.y0) and figure.bbox.contains(box.x1, box.y1)
    return ax


def test_groups_stand_over_their_tokens_from_the_input_up_to_the_answer():
    ax = assert_fits_a_page(circuit())
    at = {text.get_text(): text.get_position() for text in ax.texts}
    columns = {"Early MLPs": "io", "Induction heads": "s2", "Movers": "end", "Logits": "end"}
    assert all(at[title][0] == at[name][0] for title, name in columns.items())
    assert at["io"][0] == at["␣Mary"][0] and at["5"][0] == at["␣left"][0] > at["s1"][0]
    order = ["io", "Early MLPs", "Induction heads", "Inhibition heads", "Movers", "Logits"]
    assert sorted(order, key=lambda name: at[name][1]) == order
    said = " ".join(at)
    assert "looks at “␣left”" in said and "effect 0.86" in said and "␣Mary over ␣John" in said
    assert "Not drawn: 1 of 9 connections, none above 0.02." in said


def test_a_position_from_the_end_keeps_that_number():
    groups = [("heads", "L0H0", -7, None, 1, "")]
    drawing = group_drawing(circuit(groups, [("heads", "logits", "input", 1, -7)]))
    label = next(words for words in drawing.words if words.text == "-7")
    assert [box.lines[0].text for box in drawing.boxes if box.x == label.x] == ["␣left", "Heads"]


def test_an_arrow_joins_its_groups_behind_no_other_and_is_marked_by_its_kind():
    drawing = group_drawing(circuit())
    arrows = {(arrow.source, arrow.target): arrow for arrow in drawing.arrows if arrow.source}
    assert len(arrows) == 8
    for source, target, kind, effect, _ in CONNECTIONS[:8]:
        arrow = arrows[source, target]
        assert (arrow.mark.text if arrow.mark else "input") == kind and arrow.dashed == (effect < 0)
        (start,), (end,) = (
            [box for box in drawing.boxes if holds(box, point, 0.1)]
            for point in (arrow.curve[0], arrow.head[1])
        )
        assert (start.group or "embed", end.group or end.node) == (source, target)
        assert not any(holds(box, BEZIER @ arrow.curve, -0.1).any() for box in drawing.boxes)
    # The MLP feeds these heads from another token than its own column's.
    s1 = next(words for words in drawing.words if words.text == "s1")
    assert abs(arrows["early MLPs", "previous-token heads"].curve[0, 0] - s1.x) <= 20


def test_no_arrow_comes_from_a_token_that_its_target_cannot_see():
    later = [("embed", "previous-token heads", "value", 0.9, "s2"), *CONNECTIONS]
    drawing = group_drawing(circuit(connections=later))
    arrow = next(a for a in drawing.arrows if (a.source, a.target) == later[0][:2])
    s1 = next(words for words in drawing.words if words.text == "s1")
    assert abs(arrow.curve[0, 0] - s1.x) <= 15


def test_an_mlp_is_fed_at_its_sources_token_and_stands_under_what_it_mainly_feeds():
    both_ways = [
        ("induction heads", "early MLPs", "input", 0.2, "s2"),
        ("early MLPs", "induction heads", "query", 0.7, "s2"),
    ]
    late_mlps = [GROUPS[0], *GROUPS[2:4], GROUPS[1], *GROUPS[4:]]
    drawing = group_drawing(circuit(late_mlps, both_ways + CONNECTIONS))
    (heads,) = [box for box in drawing.boxes if box.group == "induction heads"]
    (mlps,) = [box for box in drawing.boxes if box.group == "early MLPs" and box.x == heads.x]
    arrow = next(a for a in drawing.arrows if (a.source, a.target) == both_ways[0][:2])
    assert mlps.y < heads.y and holds(mlps, arrow.head[1], 0.1)


def test_a_group_of_little_effect_is_listed_with_no_arrow():
    weak = ("late MLPs", "MLP11", "end", None, 0.02, "")
    found = circuit([*GROUPS, weak], [*CONNECTIONS, ("late MLPs", "logits", "input", 0.02, "end")])
    said = " ".join(text.get_text() for text in assert_fits_a_page(found).texts)
    assert "with little effect" in said and "Late MLPs" in said and "Not drawn: 2 of 10" in said
    assert "late MLPs" not in {arrow.source for arrow in group_drawing(found).arrows}


def test_what_was_left_out_is_drawn_apart_and_joined_to_nothing():
    drawing = group_drawing(circuit())
    (box,) = [box for box in drawing.boxes if box.dashed]
    assert [words.text for words in box.lines[:2]] == ["L10H7  −0.50", "negative mover"]
    assert not any(holds(box, BEZIER @ arrow.curve, 2).any() for arrow in drawing.arrows)


@pytest.mark.parametrize("positions", [[-1] * 12, range(3, 600, 50), [None, 0, 1, 2] * 3])
def test_a_chain_of_twelve_groups_fits_a_page_wherever_they_act(positions):
    names = [f"heads of the kind {n}" for n in range(12)]
    groups = [(n, "L10H10, L11H11", at, 1, 0.5, "") for n, at in zip(names, positions, strict=True)]
    chain = zip(["embed", *names], [*names, "logits"], [0, *positions], strict=True)
    connections = [(source, target, "key", 0.5, at) for source, target, at in chain]
    assert_fits_a_page(circuit(groups, connections, ["$\n longwinded"] * 600, end=599))


def test_detail_draws_every_edge_and_the_callers_axes_take_the_groups():
    assert "L4H11" in {
        text.get_text() for text in drawn(cp.plot_circuit(circuit(), detail=True)).texts
    }
    ax = matplotlib.figure.Figure(figsize=(4, 4)).subplots()
    assert cp.plot_circuit(circuit(), ax=ax) is ax.figure
    assert max(text.get_size() for text in ax.texts) < 4  # Shrunk with the boxes.


def test_a_comparison_colours_each_edge_by_the_circuits_that_have_it():
    table = pd.DataFrame(
        {"source": ["embed", "L0H0", "L0H1"], "target": ["L0H0.v", *["logits"] * 2]}
    )
    table = table.assign(effect_first=[0.1, 0.2, None], effect_second=[0.1, None, -0.3])
    table.attrs = {"overlap": 1 / 3, "chance": 0.2}
    figure = cp.plot_circuit(table)
    edges = [patch for patch in drawn(figure).patches if not patch.get_fill()]
    assert [to_hex(edge.get_edgecolor()) for edge in edges] == ["#404040", "#0072b2", "#d55e00"]
    assert legend_of(figure) == [
        *("in both (1)", "only in the first (1)", "only in the second (1)"),
        "overlap 0.33, by chance 0.20",
    ]

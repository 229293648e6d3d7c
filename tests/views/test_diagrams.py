"""The diagrams of circuits and predictions, mostly from tables made by hand."""

import itertools
import json
import re
from types import SimpleNamespace

import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
from figures import drawn, said, ticks
from superposed import colour_task, with_known_features

import circuit_probe as cp
from circuit_probe.views.diagrams.edges import comparison_drawing, edge_drawing
from circuit_probe.views.diagrams.groups import group_drawing
from circuit_probe.views.diagrams.induction import induction_drawing
from circuit_probe.views.diagrams.prediction import prediction_drawings
from circuit_probe.views.diagrams.routing import BEZIER

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WORDS = "When Mary and John left $ , John gave it to"
PROMPT = ["<s>", *(f" {word}" for word in WORDS.split())]
GROUPS = [
    ("embed", "embed", "s2", None, 1, ""),
    ("early MLPs", "MLP0", "io", None, 0.97, ""),
    ("previous-token heads", "L4H11, L2H2", 5, "s1", 0.68, "previous_token"),
    ("induction heads", "L5H5, L6H9", "s2", 5, 0.86, "induction"),
    ("inhibition heads", "L8H6, L8H10", "end", "s2", 0.99, "inhibition"),
    ("movers", ", ".join(f"L9H{n}" for n in range(12)), "end", "io", 0.84, "mover"),
]
CONNECTIONS = [
    ("embed", "early MLPs", "input", 0.95, "io", "io"),
    ("early MLPs", "previous-token heads", "value", 0.5, "s1", 5),
    ("early MLPs", "movers", "value", 0.8, "io", "end"),
    ("previous-token heads", "induction heads", "key", 0.66, 5, "s2"),
    ("induction heads", "inhibition heads", "value", 0.8, "s2", "end"),
    ("inhibition heads", "movers", "query", 0.9, "end", "end"),
    ("inhibition heads", "logits", "input", -0.1, "end", "end"),
    ("movers", "logits", "input", 0.84, "end", "end"),
    ("movers", "movers", "query", 0.3, "end", "end"),
    ("embed", "movers", "key", 0.011, "io", "end"),
]
NAMES = [0, 1, "io", 3, "s1", 5, 6, 7, "s2", 9, 10, "end"]


def table(rows, columns):
    return pd.DataFrame(rows, columns=columns.split(), dtype=object).infer_objects()


def circuit(groups=GROUPS, connections=CONNECTIONS, tokens=PROMPT, names=NAMES, roles=None):
    groups = table(groups, "group nodes position attends_to effect role")
    left_out = [("L10H7", names[-1], names[2], -0.5, "suppressor")]
    return SimpleNamespace(
        kind="circuit",
        edges=table([("embed", "L4H11.v", 1), ("L4H11", "logits", 1)], "source target effect"),
        nodes=table([("L4H11", "mover", "end")], "label role position"),
        groups=groups.assign(minor=groups["effect"] < 0.1),
        group_edges=table(connections, "source target kind effect position target_position"),
        left_out=table(left_out, "label position attends_to model_effect role"),
        example={"clean": tokens, "answers": [" Mary"], "wrong": [" John"], "roles": roles}
        | {"names": names, "positions": {n: i for i, n in enumerate(names) if isinstance(n, str)}},
    )


def joined(drawing):
    """The arrows that are not the legend's samples, weakest first."""
    return [arrow for arrow in drawing.arrows if arrow.source.key]


def written(drawing):
    return [words.text for words in drawing.words]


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
    bold_last = sorted(ax.texts, key=lambda text: text.get_weight() == "bold")
    at = {text.get_text(): text.get_position() for text in bold_last}
    columns = {"Early MLPs": "io", "Induction heads": "s2", "Movers": "end", "Logits": "end"}
    assert all(at[title][0] == at[name][0] for title, name in columns.items())
    assert at["io"][0] == at["␣Mary"][0] and at["5"][0] == at["␣left"][0] > at["s1"][0]
    order = ["io", "Early MLPs", "Induction heads", "Inhibition heads", "Movers", "Logits"]
    assert sorted(order, key=lambda name: at[name][1]) == order
    text = " ".join(at)
    assert "looks at “␣left”" in text and "effect 0.86" in text and "␣Mary over ␣John" in text
    assert "Not drawn: 1 of 9 connections between groups, none above 0.02." in text


def test_a_position_from_the_end_keeps_that_number():
    groups, connections = (
        [("heads", "L0H0", -7, None, 1, "")],
        [("heads", "logits", "input", 1, -7, -7)],
    )
    boxes = group_drawing(circuit(groups, connections, names=range(-12, 0))).boxes
    (heads,) = [box for box in boxes if box.key == "heads"]
    (token,) = [box for box in boxes if box.key == "embed" and box.x == heads.x]
    assert [words.text for words in token.lines] == ["␣left", "-7"]


def test_an_arrow_joins_the_positions_of_its_row_behind_no_box_and_is_marked_by_its_kind():
    connections = [
        *CONNECTIONS[:8],
        ("early MLPs", "movers", "value", 0.3, "s1", "end"),
        ("embed", "previous-token heads", "value", 0.9, "io", 3),
    ]
    drawing = group_drawing(circuit(connections=connections))
    name_at = {box.x: box.lines[1].text for box in drawing.boxes if box.key == "embed"}
    found = set()
    for arrow in joined(drawing):
        (start,), (end,) = (
            [box for box in drawing.boxes if holds(box, point, 0.1)]
            for point in (arrow.curve[0], arrow.head[1])
        )
        kind = arrow.mark.text if arrow.mark else "input"
        found.add((start.key, end.key, kind, arrow.dashed, name_at[start.x], name_at[end.x]))
        assert not any(holds(box, BEZIER @ arrow.curve, -0.1).any() for box in drawing.boxes)
    assert found == {(*row[:3], row[3] < 0, str(row[4]), str(row[5])) for row in connections}


def test_a_group_stands_under_what_it_mainly_feeds():
    both_ways = [
        ("induction heads", "early MLPs", "input", 0.2, "s2", "s2"),
        ("early MLPs", "induction heads", "query", 0.7, "s2", "s2"),
    ]
    late_mlps = [GROUPS[0], *GROUPS[2:4], GROUPS[1], *GROUPS[4:]]
    drawing = group_drawing(circuit(late_mlps, both_ways + CONNECTIONS))
    (heads,) = [box for box in drawing.boxes if box.key == "induction heads"]
    (mlps,) = [box for box in drawing.boxes if box.key == "early MLPs" and box.x == heads.x]
    assert mlps.y < heads.y


def test_a_chat_has_its_template_folded_and_a_span_in_one_box():
    tokens = ["<s>", "user", "\n", "Where", " is", " New", " York", "?", "<e>", "model", "\n"]
    names = [*["unnamed"] * 5, "city", "city", *["unnamed"] * 3, "end"]
    roles = ["template"] * 3 + ["user"] * 5 + ["template"] * 3
    groups = [("movers", "L1H0", "end", "city", 1, "mover")]
    connections = [
        ("embed", "movers", "value", 1, "city", "end"),
        ("embed", "movers", "key", 1, "city", None),
        ("movers", "logits", "input", 1, "end", "end"),
    ]
    found = circuit(groups, connections, tokens, names, roles)
    found.example |= {"whole": True, "answers": ["In", " US"], "wrong": []}
    drawing = group_drawing(found)
    assert [box.lines[1].text for box in drawing.boxes if box.key == "logits"] == ["In␣US"]
    assert [b.lines[0].text for b in drawing.boxes if b.key == "embed"] == ["␣New␣York", "↵"]
    assert {"⋯ Where is", "? ⋯"} <= set(written(drawing)) and len(joined(drawing)) == 2


def test_a_minor_group_and_what_was_left_out_are_listed_and_joined_to_nothing():
    weak = ("late MLPs", "MLP11", "end", None, 0.02, "")
    more = ("late MLPs", "logits", "input", 0.02, "end", "end")
    found = circuit([*GROUPS, weak], [*CONNECTIONS, more])
    text = said(assert_fits_a_page(found).figure)
    assert "with less effect" in text and "Late MLPs" in text and "Not drawn: 2 of 10" in text
    drawing = group_drawing(found)
    assert "late MLPs" not in {arrow.source.key for arrow in drawing.arrows}
    (box,) = [box for box in drawing.boxes if box.dashed]
    assert [words.text for words in box.lines[:2]] == ["L10H7  −0.50", "suppressor"]
    assert drawing.bottom < box.top < min(b.y for b in drawing.boxes if b.key == "embed")
    drawing = group_drawing(found, on_paper=True)
    (box,) = [box for box in drawing.boxes if box.dashed]
    assert not any(holds(box, BEZIER @ arrow.curve, 2).any() for arrow in drawing.arrows)
    assert "Late MLPs" in said(cp.plot(circuit([GROUPS[0], weak], [more])))


@pytest.mark.parametrize("positions", [[599] * 12, range(3, 600, 50), [None, 0, 1, 2] * 3])
def test_a_chain_of_twelve_groups_fits_a_page_wherever_they_act(positions):
    names = [f"heads of the kind {n}" for n in range(12)]
    groups = [(n, "L10H10, L11H11", at, 1, 0.5, "") for n, at in zip(names, positions, strict=True)]
    ends = (["embed", *names], [*names, "logits"], [0, *positions], [*positions, 599])
    connections = [(a, b, "key", 0.5, start, end) for a, b, start, end in zip(*ends, strict=True)]
    assert_fits_a_page(circuit(groups, connections, ["$\n longwinded"] * 600, range(600)))


def test_detail_draws_every_edge_and_the_callers_axes_take_the_groups():
    assert "L4H11 end" in said(cp.plot(circuit(), detail=True))
    ax = matplotlib.figure.Figure(figsize=(4, 4)).subplots()
    assert cp.plot_circuit(circuit(), ax=ax) is ax.figure
    assert max(text.get_size() for text in ax.texts) < 4.5  # Shrunk with the boxes.
    empty = SimpleNamespace(kind="circuit", edges=pd.DataFrame())
    assert "No circuit" in said(cp.plot(empty))


def test_edges_run_upwards_by_layer_and_negative_ones_are_dashed():
    order = ["embed", "L0H1", "MLP0", "L1H0", "MIX2", "MLP2", "logits"]
    targets = ["L0H1.v", "MLP0", "L1H0.k", "MIX2", "MLP2", "logits"]
    effects = [0.1, 0.2, -0.3, 0.4, 0.5, 0.6]
    edges = table(zip(order, targets, effects, strict=False), "source target effect")
    drawing = edge_drawing(edges, table([("L1H0", "mover", "end")], "label role position"))
    assert [box.key for box in sorted(drawing.boxes, key=lambda b: b.y) if box.key] == order
    assert [arrow.dashed for arrow in joined(drawing)] == [0, 0, 1, 0, 0, 0]
    assert np.all(np.diff([arrow.width for arrow in joined(drawing)]) > 0)
    assert {"mover", "into a key", "negative effect", "effect 0.6"} <= set(written(drawing))
    with pytest.raises(cp.InputError, match="'L0N1' is not a node"):
        cp.plot_circuit(edges.replace("L0H1", "L0N1"))


def test_edges_say_what_is_an_estimate_or_only_a_rank_and_how_many_seeds_chose_them():
    edges = table([("embed", "L0H0.v", 0.9), ("L0H0", "logits", 0.004)], "source target effect")
    assert "estimate" not in said(cp.plot_circuit(edges.assign(exact=True)))
    assert "The effects are estimates." in said(cp.plot_circuit(edges.assign(exact=False)))
    some = said(cp.plot_circuit(edges.assign(exact=[True, False])))
    assert "1 of the effects, none above 0.01, are estimates." in some
    ranked = edge_drawing(edges.drop(columns="effect").assign(rank=[2, 1]))
    assert joined(ranked)[-1].source.key == "L0H0" and "not measured" in " ".join(written(ranked))

    found = circuit()
    found.group_edges["stability"] = [1 / 3] + [1] * 9
    for drawing in (edge_drawing(edges.assign(stability=[1 / 3, 1])), group_drawing(found)):
        pale = [arrow.source.key for arrow in joined(drawing) if arrow.opacity < 1]
        assert pale == ["embed"] and "chosen by 33% of seeds" in written(drawing)


def test_no_two_nodes_of_a_dense_circuit_overlap():
    heads = [(layer, head) for layer in range(4) for head in range(12)]
    edges = [(f"L{a}H{b}", f"L{c}H{d}.q", b - d) for a, b in heads for c, d in heads if a < c]
    edges += [(f"L{a}H{b}", f"MLP{a}", 20) for a, b in heads]
    drawing = edge_drawing(table(edges, "source target effect"))
    boxes = [box for box in drawing.boxes if box.key]
    assert json.dumps([drawing.packed(), group_drawing(circuit()).packed()], allow_nan=False)
    assert len(boxes) == 52 and "The strongest 600 of 912 edges." in written(drawing)
    for a, b in itertools.combinations(boxes, 2):
        assert not holds(a, np.array([b.x, b.y]), (b.width / 2, b.height / 2))


def test_a_comparison_colours_each_edge_by_the_circuits_that_have_it():
    rows = [
        ("embed", "L0H0.v", 0.1, 0.1),
        ("L0H0", "logits", 0.2, None),
        ("L0H1", "logits", None, -0.3),
    ]
    compared = table(rows, "source target effect_first effect_second")
    compared.attrs = {"overlap": 1 / 3, "chance": 0.2}
    colours = [arrow.colour for arrow in joined(comparison_drawing(compared))]
    assert colours == ["#404040", "#0072B2", "#D55E00"]
    legend = (
        "in both (1) only in the first (1) only in the second (1) Overlap 0.33, by chance 0.20."
    )
    assert legend in said(cp.plot(compared))


def test_the_induction_diagram_tells_verified_edges_from_rejected(wired):
    found = cp.find_induction_circuit(wired, n_sequences=2, seq_len=21)
    assert [arrow.dashed for arrow in joined(induction_drawing(found))] == [False]
    arrows = joined(induction_drawing(found, rejected=True))
    ends = [(arrow.source.key, arrow.target.key, arrow.dashed) for arrow in arrows]
    assert ends == [("L0H1", "L1H0", True), ("L0H0", "L1H0", False)]
    found.edges.loc[~found.edges["verified"], ["kind", "value_drop"]] = ["v", 0.25]
    assert "value edge, drop 0.25" in said(cp.plot(found))
    found.heads["role"] = found.heads["role"].replace("induction", "suppressor")
    assert "suppressor" in said(cp.plot(found))
    found.heads["role"] = ""
    assert "no induction heads" in said(cp.plot(found))


def test_a_prediction_has_the_prompt_along_the_bottom_and_layers_upward():
    why = cp.explain_prediction("wired-2l", "abcab", against="a")
    figure = cp.plot_explanation(why)
    assert "steers a key" in said(figure) and "flow through a head" in said(figure)
    at = {text.get_text().split(" ")[0]: text.get_position() for text in figure.axes[0].texts}
    line = [t for t in figure.axes[0].texts if abs(t.get_position()[1] - at["b"][1]) < 2]
    line.sort(key=lambda text: text.get_position()[0])
    assert "".join(text.get_text() for text in line) == "abcab"
    assert at["b"][1] < at["L0H0"][1] < at["L1H0"][1] < at['"c"'][1]
    assert [at["L0H0"][0], at["L1H0"][0]] == pytest.approx([at["c"][0], line[-1].get_position()[0]])

    packed = json.loads(json.dumps(prediction_drawings(why, [40])[0].packed(), allow_nan=False))
    tops = {box["key"]: box["y"] for box in packed["boxes"] if "key" in box}
    assert 0 <= tops["logits"] < tops["L1H0@5"] < tops["L0H0@3"] < packed["height"]
    assert ("L0H0@3", "L1H0@5") in {(a.get("source"), a.get("target")) for a in packed["arrows"]}


def test_a_long_prediction_fits_a_page_and_no_two_labels_overlap():
    prompt = "def area(width, height):\n    return width * height\n\n" * 3 + "def area(width,"
    why = cp.explain_prediction("toy-2l", prompt, max_nodes=24)
    figure = cp.plot(why)
    assert figure.get_figwidth() <= 6.9
    for each in (figure, cp.plot(why, detail=True)):
        texts = drawn(each).texts
        boxes = [text.get_window_extent().padded(-1.5) for text in texts]
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    heads = [text for text in texts if re.match(r"L\dH", text.get_text())]
    assert len(heads) == (why.nodes["kind"] == "head").sum()


def test_a_prediction_has_its_prompt_as_typed():
    (drawing,) = prediction_drawings(
        cp.explain_prediction("toy-2l", "It’s 日本 x", max_nodes=1), [0]
    )
    assert "It’s 日本" in written(drawing)


def test_features_are_drawn_by_their_own_labels():
    model, task = with_known_features(), colour_task()
    why = cp.explain_prediction(model, task.clean[0], reference=task.clean, max_nodes=6)
    features = why.nodes.query("kind == 'feature'")["label"]
    assert len(features) and all(f"{label} " in said(cp.plot(why)) for label in features)
    only = ["L0.F0", "L0.error", "final.F10"]
    assert ticks(drawn(cp.plot(cp.patch(model, task[0], "feature", only=only))).yaxis) == only

import numpy as np
import pandas as pd
import pytest
import torch
from builders import random_toy, tiny
from pairs import random_task

import circuit_probe as cp
from circuit_probe.analyses.circuits import find_circuit as searching
from circuit_probe.analyses.circuits.edges.edge_checks import checked_graph
from circuit_probe.analyses.circuits.edges.measuring import Runners
from circuit_probe.analyses.circuits.evaluation import group_effects
from circuit_probe.analyses.circuits.search import pair_loss
from circuit_probe.analyses.circuits.search.learning import Learner
from circuit_probe.analyses.circuits.search.ranking import joining_sizes
from circuit_probe.analyses.circuits.search.sizing import first_that_will_do
from circuit_probe.analyses.patching.nodes import Nodes
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.engine.options import Options
from circuit_probe.engine.runs.entry import in_session
from circuit_probe.models.loading.live import take

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")


@pytest.fixture(scope="module")
def toy():
    model = cp.load("toy-2l")
    task = cp.make_task("induction", model, n=24)
    return model, task, cp.find_circuit(model, task)


@pytest.fixture(scope="module")
def nodes():
    return in_session(take(tiny("gpt2"), None, "float32"), Options(), Nodes)


@pytest.fixture(scope="module")
def wired_circuit():
    return cp.find_circuit("wired-2l", cp.make_task("induction", "wired-2l", n=8), effort=0.25)


def joined(edges):
    return set(edges["source"] + "→" + edges["target"])


def test_the_wired_circuit_is_found_whole_and_alone(wired_circuit):
    circuit = wired_circuit
    assert joined(circuit.edges) == {"embed→L0H0.v", "L0H0→L1H0.k", "L1H0→logits"}
    assert circuit.checks["faithfulness"].tolist() == pytest.approx([1, 0, 0, 1], abs=0.01)
    assert str(circuit).startswith("wired-2l has a circuit of 3 edges, of 81, through 2 heads.")
    assert circuit.edges["stability"].isna().all()
    assert circuit.left_out.empty and "only 8 distinct pairs" in str(circuit)


def test_the_toys_previous_token_head_feeds_the_keys_of_its_induction_head(toy):
    _, _, circuit = toy
    assert {"embed→L0H5.v", "L0H5→L1H2.k", "L1H2→logits"} <= joined(circuit.edges)
    assert len(circuit.edges) <= 11 and circuit.curve["faithfulness"].iloc[0] < 0.7
    roles = circuit.nodes.set_index("label")["role"]
    assert (roles["L0H5"], roles["L1H2"]) == ("previous_token", "induction")


def test_every_figure_is_that_of_the_held_out_pairs(toy):
    model, task, circuit = toy
    held_out = task[circuit.pairs["held_out"].to_numpy()]
    assert len(held_out) == 12

    def kept(edges):
        return cp.evaluate_circuit(model, held_out, edges).iloc[0]

    whole, checks = kept(circuit), circuit.checks.set_index("condition")
    columns = ["size", "faithfulness", "faithfulness_sem", "error", "kl"]
    on_curve = circuit.curve.set_index("size", drop=False).loc[len(circuit.edges)]
    np.testing.assert_allclose(on_curve[columns], whole[columns], atol=1e-4)
    assert checks["faithfulness"]["circuit"] == pytest.approx(whole["faithfulness"], abs=1e-4)
    assert circuit.pairs.query("held_out")["circuit"].mean() == pytest.approx(
        whole["circuit"], 1e-4
    )
    for index, effect in circuit.edges["effect"].items():
        fall = whole["faithfulness"] - kept(circuit.edges.drop(index))["faithfulness"]
        assert effect == pytest.approx(fall, abs=1e-4)
    for node in circuit.nodes.itertuples():
        rest = kept(circuit.edges[circuit.edges["source"] != node.label])
        assert node.effect == pytest.approx(whole["faithfulness"] - rest["faithfulness"], abs=1e-4)
    at_positions = cp.evaluate_circuit(model, held_out, circuit, by_position=True)
    assert checks["faithfulness"]["at_positions"] == pytest.approx(
        at_positions["faithfulness"].item(), abs=1e-4
    )
    group = circuit.edges["source"].map(circuit.nodes.set_index("label")["group"])
    for each in circuit.groups.itertuples():
        rest = kept(circuit.edges[group != each.group])
        assert each.effect == pytest.approx(whole["faithfulness"] - rest["faithfulness"], abs=1e-4)
    bundle = circuit.group_edges.query("kind == 'key'").nlargest(1, "effect").iloc[0]
    into_keys = (group == bundle["source"]) & circuit.edges["target"].str.endswith(".k")
    fall = whole["faithfulness"] - kept(circuit.edges[~into_keys])["faithfulness"]
    assert [bundle["n_edges"], bundle["effect"]] == pytest.approx([into_keys.sum(), fall], abs=1e-4)
    again = in_session(
        take(model, None, "float32"), Options(), lambda s: group_effects(s, held_out, circuit)
    )
    np.testing.assert_allclose(again["effect"], circuit.groups["effect"], atol=1e-4)
    heads = circuit.nodes.merge(cp.patch(model, held_out, direction="noise"), on="label")
    np.testing.assert_allclose(heads["model_effect"], heads["effect_y"], atol=1e-4)
    everything = circuit.scores
    others = everything[
        ~(everything["source"] + "→" + everything["target"]).isin(joined(circuit.edges))
    ]
    assert checks["faithfulness"]["without_circuit"] == pytest.approx(
        kept(others)["faithfulness"], abs=1e-4
    )


def test_held_out_pairs_choose_nothing_and_are_heard_when_they_disagree(wired):
    task = cp.make_task("induction", wired, n=16)
    first = cp.find_circuit(wired, task, effort=0.25)
    held_out = first.pairs["held_out"].to_numpy()

    def metric(logits, index):
        """On held-out pairs it asks for more: the circuit keeps the lead, but not this."""
        right, wrong = (np.array(ids)[index, 0] for ids in (task.answers, task.wrong))
        rows = np.arange(len(index))
        return logits[rows, right] - logits[rows, wrong] * logits.new_tensor(
            1 + 4 * held_out[index]
        )

    second = cp.find_circuit(wired, cp.Task(task.clean, task.corrupt, metric=metric), effort=0.25)
    assert joined(second.edges) == joined(first.edges)
    np.testing.assert_allclose(second.scores["score"], first.scores["score"], atol=0.01)
    second.checks.loc[0, "faithfulness"] = 0.7
    assert "misses the aim" in str(second) and "misses" not in str(first)


@pytest.mark.parametrize("family", ["olmo2", "gptj", "lfm2"])
def test_taking_out_one_edge_reuses_the_rest_of_the_run_rightly(family):
    model, pairs = tiny(family), random_task((6, 7, 6, 8, 6, 7, 6, 8, 7, 7))
    task = cp.Task(pairs.clean, pairs.corrupt)
    circuit = cp.find_circuit(model, task, faithfulness=0.3, max_edges=40, effort=0.1)
    held_out = task[circuit.pairs["held_out"].to_numpy()]
    whole = circuit.checks["faithfulness"][0]
    assert circuit.found
    for index, effect in circuit.edges["effect"][::5].items():
        rest = cp.evaluate_circuit(model, held_out, circuit.edges.drop(index))
        assert effect == pytest.approx(whole - rest["faithfulness"].item(), abs=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_model_has_no_circuit(seed):
    model = random_toy(seed=seed) if seed % 2 else tiny(["gpt2", "llama"][seed // 2])
    with pytest.warns(UserWarning):
        circuit = cp.find_circuit(model, cp.make_task("induction", model, n=24, seed=seed))
    assert not circuit.found and circuit.edges.empty and str(circuit).startswith("No circuit")


def test_too_few_edges_are_said_to_be_too_few(toy):
    model, task, _ = toy
    circuit = cp.find_circuit(model, task, max_edges=3, effort=0.05)
    assert not circuit.found and "at most 3 edges" in str(circuit) and len(circuit.curve)


def test_batches_of_any_size_find_the_same_circuit(wired, wired_circuit):
    together = wired_circuit
    apart = cp.find_circuit(wired, together.task, batch_size=3, effort=0.25)
    pd.testing.assert_frame_equal(together.nodes, apart.nodes, atol=1e-4)


def test_a_pair_and_its_reverse_are_never_on_opposite_sides(wired):
    task = cp.make_task("induction", wired, n=4)
    sides, tokens = (task.clean, task.corrupt), (task.answers, task.wrong)
    twice = cp.Task(*(a + b for a, b in (sides, sides[::-1], tokens, tokens[::-1])))
    held_out = cp.find_circuit(wired, twice, effort=0.01).pairs["held_out"].tolist()
    assert held_out[:4] == held_out[4:] and sum(held_out) == 4
    with pytest.raises(cp.InputError, match="at least 4"):
        cp.find_circuit(wired, task[:3])


def test_a_circuit_of_two_edges_and_a_model_with_no_layers_are_searched(wired):
    rows = [("xbyd" + a, "xbyd" + b, c, d) for a, b, c, d in ("xybd", "yxdb")]
    rows += [("pqrs" + a, "pqrs" + b, c, d) for a, b, c, d in ("prqs", "rpsq")]
    circuit = cp.find_circuit(wired, cp.Task(*map(list, zip(*rows, strict=True))), effort=0.25)
    assert joined(circuit.edges) == {"embed→L1H0.q", "L1H0→logits"}
    bigrams = cp.Task([[0, i] for i in range(1, 41)], [[0, i] for i in range(41, 81)])
    assert joined(cp.find_circuit("toy-0l", bigrams).edges) == {"embed→logits"}


def test_one_search_gives_a_circuit_of_every_size(toy):
    model, task, circuit = toy
    assert len(circuit.scores) == 257 and circuit.at(0).empty
    assert joined(circuit.at(len(circuit.edges))) == joined(circuit.edges)
    held_out, row = task[circuit.pairs["held_out"].to_numpy()], circuit.curve.iloc[1]
    again = cp.evaluate_circuit(model, held_out, circuit.at(int(row["size"]))).iloc[0]
    np.testing.assert_allclose(again[row.index], row, atol=1e-4)
    assert (abs(circuit.curve["faithfulness"] - 1).diff() < 0.02)[1:].all()


@pytest.mark.parametrize("seed", range(5))
def test_an_edge_joins_when_the_better_ones_put_it_on_a_path(seed, nodes):
    scores = np.random.default_rng(seed).normal(size=nodes.edges.sum())
    sizes, expected = joining_sizes(nodes, scores), np.zeros(nodes.edges.shape, int)
    for lowest in np.sort(scores):
        edges = np.zeros_like(nodes.edges)
        edges[nodes.edges] = scores >= lowest
        for _ in nodes.sources:
            fed, read = {0, *nodes.owner[edges.any(1)]}, {-1, *edges.nonzero()[1]}
            edges &= np.isin(range(edges.shape[1]), [*fed]) & np.isin(nodes.owner, [*read])[:, None]
        expected[edges] = edges.sum()
    first = expected == expected[nodes.edges].min()  # These may be split further.
    np.testing.assert_array_equal(sizes[nodes.edges & ~first], expected[nodes.edges & ~first])
    path = sizes == sizes.min()
    assert first[path].all() and len(set(path.nonzero()[1])) == path.sum() == sizes.min()


@pytest.mark.parametrize("objective", ["metric", "kl"])
def test_learning_mends_a_ranking_that_starts_wrong(toy, objective, monkeypatch):
    """Every edge starts level, but for a few useless ones that start on top."""
    model, task, _ = toy
    integrate = Learner._integrate

    def misled(self, pairs):
        effects, tokens = integrate(self, pairs)
        scores = np.abs(effects)
        start = np.where(scores > np.sort(scores)[-30], 0.0, -2.0)
        start[np.argsort(scores)[-30:-20]] = 0.5
        return np.exp(start), tokens

    monkeypatch.setattr(Learner, "_integrate", misled)
    circuit = cp.find_circuit(model, task, objective=objective)
    assert {"embed→L0H5.v", "L0H5→L1H2.k", "L1H2→logits"} <= joined(circuit.edges)
    assert len(circuit.edges) <= 14


def test_shuffled_answers_have_no_circuit(toy):
    model, task, _ = toy
    shuffled = cp.Task(task.clean, task.corrupt, task.answers[::-1], task.wrong[::-1])
    with pytest.warns(UserWarning, match="does not do this task"):
        assert "does not clearly do this task" in cp.find_circuit(model, shuffled).why_none


def test_copies_count_once_and_pairs_that_share_a_prompt_stay_together(toy):
    model, task, _ = toy
    once, often = (cp.evaluate_circuit(model, task[[0, 1] * n], toy[2]) for n in (1, 16))
    assert often["faithfulness_sem"].item() == pytest.approx(once["faithfulness_sem"].item(), 1e-3)
    rows = [0, 1, 2, 3] * 4
    shared = cp.Task(task[rows].clean, task[:16].corrupt)
    held_out = cp.find_circuit(model, shared, effort=0.01, max_edges=1).pairs["held_out"]
    assert (held_out.groupby(np.array(rows)).nunique() == 1).all() and held_out.sum() == 8


def test_twins_of_different_lengths_are_searched(wired):
    task = cp.make_task("induction", wired, n=8)
    longer = [[ids[0], ids[-1] % 5 + 1, *ids[1:]] for ids in map(list, task.corrupt)]
    uneven = cp.Task(task.clean, longer, task.answers, task.wrong, unequal="align")
    circuit = cp.find_circuit(wired, uneven, effort=0.25)
    assert {"L0H0→L1H0.k", "L1H0→logits"} <= joined(circuit.edges)
    again = cp.evaluate_circuit(wired, uneven[circuit.pairs["held_out"].to_numpy()], circuit)
    assert again["faithfulness"].item() == pytest.approx(circuit.checks["faithfulness"][0], 1e-4)


@pytest.mark.parametrize(
    "options",
    [{"effort": 0}, {"objective": "kld"}, {"max_edges": 0}, {"seeds": 3}, {"seeds": [1, 1]}],
)
def test_a_wrong_setting_is_refused(wired, options):
    with pytest.raises(cp.InputError, match=next(iter(options))):
        cp.find_circuit(wired, "induction", **options)


def test_the_account_counts_copies_of_a_pair_once():
    task = cp.make_task("induction", "wired-2l", n=4)
    circuit = cp.find_circuit("wired-2l", task[[0, 1, 2, 3] * 3], effort=0.25)
    assert "on 6 held-out pairs (2 distinct)." in circuit.sentences()[0]


@pytest.mark.parametrize(
    ("curve", "sem", "expected"),
    [
        ([0, 1, 1, 0.8, 1], 0, 170),  # Doubling would try 128 and 256, and pass over it.
        ([0, 1, 1, 0.8, 1], 0.04, 180),
        ([0, 0.87, 0.89, 0.8, 1], 0.04, 210),  # The margin would come only at three times the size.
        ([0, 0.91, 0.93, 0.8, 1], 0.04, 180),
        ([0, 0.7, 0.82, 0.6, 1], 0.06, 210),  # Noise alone could leave it this far short.
        ([0, 0.7, 0.7, 0.7, 0.7], 0.5, None),
    ],
)
def test_the_size_that_is_chosen_on_a_known_curve(curve, sem, expected):
    def measure(size):
        return 1 - np.interp(size, [60, 180, 210, 260, 600], curve), sem

    assert first_that_will_do(iter(range(10, 1000, 10)), measure, 0.1) == expected


def test_stability_is_the_share_of_seeds_whose_own_circuit_has_the_edge(wired, monkeypatch):
    """Two seeds of three put a useless edge first."""
    learn, learned = Learner.learn, []

    def misled(self, effort, seed):
        learned.append(learn(self, effort, seed))
        table = pd.DataFrame(self._nodes.table(self._nodes.edges))
        useless = table.eval("source == 'embed' and target == 'logits'").to_numpy()
        return np.where(useless, 50 if seed else -50, learned[-1])

    monkeypatch.setattr(Learner, "learn", misled)
    task = cp.make_task("induction", wired, n=8)
    circuit = cp.find_circuit(wired, task, effort=0.25, seeds=range(3))
    for table in (circuit.edges, circuit.at(4)):
        found = dict(zip(table["source"] + "→" + table["target"], table["stability"], strict=True))
        assert found.pop("embed→logits") == 2 / 3 and list(found.values()) == [1, 1, 1]
    assert circuit.attrs["settings"]["seeds"] == [0, 1, 2] and (learned[0] != learned[1]).any()


def test_the_size_is_chosen_on_pairs_that_were_not_learned_on(wired, monkeypatch):
    seen = {}

    def spy(function, name, where):
        def noting(*args):
            seen[name] = set(args[where])
            return function(*args)

        return noting

    monkeypatch.setattr(Learner, "_integrate", spy(Learner._integrate, "learned", 1))
    monkeypatch.setattr(searching, "Judge", spy(searching.Judge, "chose", 1))
    pairs = cp.find_circuit(wired, cp.make_task("induction", wired, n=24), effort=0.1).pairs
    held_out = np.flatnonzero(pairs["held_out"])
    assert sorted([*seen["learned"], *seen["chose"], *held_out]) == list(range(24))
    np.testing.assert_allclose(pairs["circuit"], pairs["clean"], rtol=0.02)


def test_a_copied_reply_needs_the_previous_token_and_induction_heads_and_no_other(wired):
    rows = []
    for first in range(8):
        a, b, c, d, w, x, y = "abcdefghijklmnop"[first : first + 7]
        # In the twin, each of the reply's tokens follows another one.
        rows.append((a + b + c + d + w + x + a, w + b + x + c + y + d + a, b + c + d))
    circuit = cp.find_circuit(wired, cp.Task(*map(list, zip(*rows, strict=True))), effort=0.25)
    assert set(circuit.nodes["label"]) == {"embed", "L0H0", "L1H0"}
    assert {"embed→L0H0.v", "L0H0→L1H0.k", "L1H0→logits"} <= joined(circuit.edges)
    assert circuit.checks["faithfulness"][0] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("metric", ["logit_diff", "log_prob", "kl"])
def test_the_learnings_likely_logits_give_nearly_the_true_loss(metric, monkeypatch):
    monkeypatch.setattr(pair_loss, "LIKELY_TOKENS", 24)
    pairs, wrong = random_task((6, 8)), [[7, 8], [9, 4, 2]] if metric == "logit_diff" else None
    right = [[3, 4, 5], [6]]
    task = cp.Task(pairs.clean, pairs.corrupt, right, wrong, metric=metric, long_answers="all")

    def work(session):
        paired = PairedTask(session, task)
        runners = Runners(checked_graph(paired), paired)
        runner = runners.keep(batch := runners.batch([0, 1]))
        loss = pair_loss.PairLoss(runners.graph, batch)
        assert len(loss._ids) == 24
        np.testing.assert_allclose(torch.stack(loss(runner.clean_final)), 0, atol=1e-5)
        (miss, kl), (_, true_kl) = loss(runner.base_final), runner.compare(runner.base_final)
        np.testing.assert_allclose(miss, -batch.gaps, atol=0.05 * batch.gaps.abs().max())
        np.testing.assert_allclose(kl, true_kl, rtol=0.2)

    model = tiny("gpt2")
    model.transformer.ln_f.weight.data *= 8  # A few tokens then hold most of the probability.
    in_session(take(model, None, "float32"), Options(), work)


@pytest.mark.filterwarnings("ignore:.*are the same tokens")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", [0, 1, 2**62])
def test_pairs_whose_twins_are_the_same_do_not_mislead_the_search(wired, seed):
    task = cp.make_task("induction", wired, n=96)
    corrupt = [
        each[i % 4 == 0] for i, each in enumerate(zip(task.clean, task.corrupt, strict=True))
    ]
    mostly_same = cp.Task(task.clean, corrupt, task.answers, task.wrong)
    circuit = cp.find_circuit(wired, mostly_same, effort=0.25, seed=seed)
    assert joined(circuit.edges) == {"embed→L0H0.v", "L0H0→L1H0.k", "L1H0→logits"}

"""Patches against plain hooks, run one at a time on the whole model."""

import numpy as np
import pandas as pd
import pytest
import torch
from builders import random_toy, tiny, toys
from hypothesis import given, settings
from hypothesis import strategies as st
from pairs import both_sides, logit_differences, random_task

import circuit_probe as cp

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")

TASK = random_task((6, 6, 6))
CLEAN, CORRUPT = both_sides(TASK)
TOY_HOOKS = {
    "residual": "hook_resid_pre",
    "attention": "hook_attn_out",
    "head": "attn.hook_z",
    "query": "attn.hook_q",
    "key": "attn.hook_k",
    "value": "attn.hook_v",
    "pattern": "attn.hook_pattern",
}


def metric(model, tokens, hooks=()):
    if hooks:
        return logit_differences(model.run_with_hooks(tokens, fwd_hooks=hooks), TASK).detach()
    result = model(tokens)
    return logit_differences(getattr(result, "logits", result), TASK).detach()


def share(changes, gaps):
    """The ratio of means, and its standard error by the delta method."""
    ratio = changes.mean() / gaps.mean()
    return [ratio, (changes - ratio * gaps).std() / len(gaps) ** 0.5 / gaps.mean().abs()]


@pytest.mark.parametrize("direction", ["denoise", "noise"])
@pytest.mark.parametrize("site", TOY_HOOKS)
def test_a_patch_by_position_equals_a_plain_hook(site, direction):
    model = random_toy(positions="rotary").requires_grad_(False)
    base, donor = (CORRUPT, CLEAN) if direction == "denoise" else (CLEAN, CORRUPT)
    cache, gaps = model.run_with_cache(donor)[1], metric(model, CLEAN) - metric(model, CORRUPT)
    table = cp.patch(model, TASK, site, by_position=True, direction=direction)
    assert len(table) == 2 * 6 * (1 if site in ("residual", "attention") else 3)
    for row in table.itertuples():
        at = (row.position,) if pd.isna(row.head) else (row.position, row.head)
        index = (slice(None), *(at[::-1] if site == "pattern" else at))

        def put(x, hook, index=index):
            x[index] = cache[hook.name][index]

        change = metric(model, base, [(f"blocks.{row.layer}.{TOY_HOOKS[site]}", put)]) - metric(
            model, base
        )
        expected = share(change if direction == "denoise" else -change, gaps)
        np.testing.assert_allclose([row.effect, row.effect_sem], expected, atol=2e-4, rtol=1e-3)


def hooked_change(model, module, index, side):
    """Denoise one module's input or output of a transformers model."""
    kept = []

    def swap(x):
        x = x.view(3, 6, -1).clone()
        kept.append(x.clone())
        x[index] = kept[0][index]
        return x

    def on_output(module, inputs, output):
        first = output[0] if isinstance(output, tuple) else output
        new = swap(first).view(first.shape)
        return (new, *output[1:]) if isinstance(output, tuple) else new

    if side == "input":
        handle = module.register_forward_pre_hook(lambda m, x: swap(x[0]).view(x[0].shape))
    else:
        handle = module.register_forward_hook(on_output)
    with handle:
        clean, patched = metric(model, CLEAN), metric(model, CORRUPT)
    corrupt = metric(model, CORRUPT)
    return ((patched - corrupt).mean() / (clean - corrupt).mean()).item()


@pytest.mark.parametrize(
    ("family", "site", "label", "module", "side", "columns"),
    [
        ("gpt2", "mlp", "MLP0", "transformer.h.0.mlp", "output", slice(None)),
        ("gpt2", "neuron", "MLP0", "transformer.h.0.mlp.c_proj", "input", 5),
        ("opt", "neuron", "MLP0", "model.decoder.layers.0.fc2", "input", 5),
        ("llama", "query", "L0H3", "model.layers.0.self_attn.q_proj", "output", slice(24, 32)),
        (
            "bloom",
            "attention",
            "ATTN0",
            "transformer.h.0.self_attention.dense",
            "output",
            slice(None),
        ),
        ("falcon", "mlp", "MLP0", "transformer.h.0.mlp", "output", slice(None)),
        ("gemma2", "head", "L0H1", "model.layers.0.self_attn.o_proj", "input", slice(8, 16)),
        ("gpt_oss", "mlp", "MLP0", "model.layers.0.mlp", "output", slice(None)),
        ("lfm2", "mixer", "MIX1", "model.layers.1.conv", "output", slice(None)),
        ("qwen3_next", "head", "L0H1", "model.layers.0.self_attn.o_proj", "input", slice(8, 16)),
    ],
)
def test_a_transformers_patch_equals_a_module_hook(family, site, label, module, side, columns):
    model = tiny(family)
    table = cp.patch(model, TASK, site, by_position=[4], only=label)
    found = table["effect"][5 if site == "neuron" else 0]
    expected = hooked_change(model, model.get_submodule(module), (slice(None), 4, columns), side)
    assert found == pytest.approx(expected, abs=1e-4) and abs(expected) > 1e-5


@pytest.mark.parametrize("site", [*TOY_HOOKS, "mlp", "neuron"])
@pytest.mark.parametrize("family", ["mistral", "bloom"])
def test_the_gradient_is_the_limit_of_exact_patches(family, site):
    model = tiny(family)
    table = model.get_input_embeddings().weight.data
    table[41] = table[5] + 1e-4 * table[6]
    task = cp.Task([[3, 7, 5, 9]], [[3, 7, 41, 9]], [1], [2])
    options = {"by_position": True, "only": [0], "dtype": "float64", "direction": "noise"}
    exact, estimate = (
        cp.patch(model, task, site, method=m, **options) for m in ("exact", "gradient")
    )
    assert exact["effect"].abs().max() > 1e-3
    pd.testing.assert_frame_equal(estimate.assign(exact=True), exact, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("name", ["logit_diff", "prob_diff", "log_prob", "kl", "own"])
def test_each_metric_follows_its_definition(name):
    model, answers, wrong = random_toy(), [[1, 2], [3], [4, 5, 6]], [[7], [8, 9], [1]]
    clean = model(CLEAN)[:, -1].detach()

    def define(logits):
        p, rows = logits.softmax(1), list(zip(range(3), answers, wrong, strict=True))
        return {
            "logit_diff": [logits[i, a].mean() - logits[i, w].mean() for i, a, w in rows],
            "prob_diff": [p[i, a].sum() - p[i, w].sum() for i, a, w in rows],
            "log_prob": [p[i, a].sum().log() for i, a, _ in rows],
            "kl": -(clean.softmax(1) * (clean.log_softmax(1) - p.log())).sum(1),
            "own": [logits[i, i] for i in range(3)],
        }[name]

    def own(logits, prompt_index):
        return logits.gather(1, prompt_index[:, None])[:, 0]

    task = cp.Task(CLEAN, CORRUPT, answers, wrong, metric=own if name == "own" else name)
    table = cp.patch(model, task, by_prompt=True, only="L1H0")
    z = model.run_with_cache(CLEAN)[1]["z", 1]
    hooks = [("blocks.1.attn.hook_z", lambda x, hook: torch.cat([z[:, :, :1], x[:, :, 1:]], 2))]
    runs = (model(CLEAN), model(CORRUPT), model.run_with_hooks(CORRUPT, fwd_hooks=hooks))
    high, low, patched = (np.asarray(define(run[:, -1].detach())) for run in runs)
    assert [table.attrs["clean"], table.attrs["corrupt"]] == pytest.approx(
        [high.mean(), low.mean()], abs=1e-5
    )
    np.testing.assert_allclose(table["effect"], (patched - low) / (high - low).mean(), atol=1e-3)


@pytest.mark.parametrize("targets", ["logits", ["L2H0.q"], ["L1H1.v", "L2H2.k"]], ids=str)
def test_path_patching_is_wang_et_als_three_runs(targets):
    model = random_toy(3).requires_grad_(False)
    clean, corrupt = (model.run_with_cache(tokens)[1] for tokens in (CLEAN, CORRUPT))
    gaps = metric(model, CLEAN) - metric(model, CORRUPT)
    table = cp.patch_paths(model, TASK, targets, position="middle" if len(targets) == 1 else None)
    at = 3 if len(targets) == 1 else slice(None)
    assert len(table) == (9 if targets == "logits" else 6)
    for row in table.itertuples():

        def hold(z, hook, row=row):
            z[:] = clean[hook.name]
            if hook.layer() == row.layer:
                z[:, at, row.head] = corrupt[hook.name][:, at, row.head]

        with model.hooks([(lambda name: name.endswith("hook_z"), hold)]):
            logits, first = model.run_with_cache(CLEAN)
        hooks = []
        for target in [] if targets == "logits" else targets:

            def take(x, hook, head=int(target[3]), first=first):
                x[:, :, head] = first[hook.name][:, :, head]

            hooks.append((f"blocks.{target[1]}.attn.hook_{target[-1]}", take))
        patched = metric(model, CLEAN, hooks) if hooks else logit_differences(logits, TASK)
        expected = share(metric(model, CLEAN) - patched, gaps)
        np.testing.assert_allclose([row.effect, row.effect_sem], expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "gptj", "lfm2"])
def test_a_path_that_meets_no_mlp_is_an_edge(family):
    model = tiny(family)
    last, target = (
        model.config.num_hidden_layers - 1,
        {"gpt2": "MLP0", "gptj": "L1H2.k", "lfm2": "MLP0"}[family],
    )
    for layer, reader in [(0, target), *([(last, "logits")] if family == "gptj" else [])]:
        paths = cp.patch_paths(model, TASK, reader, only=[layer])
        edges = cp.score_edges(
            model, TASK, method="exact", only=[(h, reader) for h in paths["label"]]
        )
        np.testing.assert_allclose(
            paths["effect"], edges.set_index("source")["effect"][paths["label"]], atol=1e-4
        )


@torch.no_grad()
def test_an_exact_edge_into_the_logits_matches_a_dense_calculation():
    model, kept = tiny("gpt2"), {}
    body, gaps = model.transformer, metric(model, CLEAN) - metric(model, CORRUPT)
    for name, module in {"z": body.h[0].attn.c_proj, "final": body.ln_f}.items():
        module.register_forward_pre_hook(
            lambda m, x, name=name: kept.setdefault(name, []).append(x[0])
        )
    model(CLEAN), model(CORRUPT)
    shift = (kept["z"][1] - kept["z"][0])[..., 8:16] @ body.h[0].attn.c_proj.weight[8:16]
    patched = logit_differences(model.lm_head(body.ln_f(kept["final"][0] + shift)), TASK)
    row = cp.score_edges(tiny("gpt2"), TASK, method="exact", only="L0H1->logits").iloc[0]
    expected = share(metric(model, CLEAN) - patched, gaps)
    np.testing.assert_allclose([row["effect"], row["effect_sem"]], expected, atol=1e-4)


def test_integrated_gradients_from_the_embedding_sum_to_the_whole_gap():
    table = cp.score_edges(tiny("llama"), TASK, steps=200)
    assert table.query("source == 'embed'")["effect"].sum() == pytest.approx(1, abs=0.05)
    assert table["effect"].abs().is_monotonic_decreasing


@pytest.mark.parametrize("method", ["resample", "mean"])
def test_a_circuit_of_nodes_replaces_every_other_output(method):
    model = random_toy().requires_grad_(False)
    corrupt = model.run_with_cache(CORRUPT)[1]

    def run(keep):
        def ablate(z, hook):
            new = corrupt[hook.name].clone()
            new = new if method == "resample" else new.mean(0).repeat(3, 1, 1, 1)
            for index in keep.get(hook.layer(), []):
                new[:, index[0], index[1]] = z[:, index[0], index[1]]
            return new

        return metric(model, CLEAN, [(lambda name: name.endswith("hook_z"), ablate)])

    nodes = pd.DataFrame({"label": ["L0H1", "L1H0", "L1H2"], "position": ["middle", None, -1]})
    row = cp.evaluate_circuit(model, TASK, nodes, method=method).iloc[0]
    kept, empty = run({0: [(3, 1)], 1: [(slice(None), 0), (5, 2)]}), run({})
    clean, gap = metric(model, CLEAN), (metric(model, CLEAN) - metric(model, CORRUPT)).mean()
    expected = [3, empty.mean(), kept.mean(), *share(kept - empty, clean - empty)]
    columns = ["size", "empty", "circuit", "faithfulness", "faithfulness_sem", "error"]
    np.testing.assert_allclose(
        row[columns], [*expected, (kept - clean).abs().mean() / gap.abs()], atol=1e-3
    )


@torch.no_grad()
def test_a_circuit_of_edges_equals_editing_each_heads_inputs():
    model = random_toy(positions="shortformer", use_split_qkv_input=True, use_attn_result=True)
    corrupt = model.run_with_cache(CORRUPT)[1]
    edges = [
        ("embed", "L0H1.v"),
        ("embed", "L1H2.q"),
        ("L0H1", "L1H2.k"),
        ("L1H2", "logits"),
        ("L0H0", "logits"),
    ]
    now = {"embed": model.W_E[CLEAN] - model.W_E[CORRUPT]}

    def note(result, hook):
        now.update(
            {f"L{hook.layer()}H{h}": (result - corrupt[hook.name])[:, :, h] for h in range(3)}
        )

    def feed(x, hook):
        x = corrupt[hook.name].clone()
        for source, target in edges:
            if target[1] == str(hook.layer()) and f"hook_{target[-1]}_" in hook.name:
                x[:, :, int(target[3])] += now[source]
        return x

    hooks = [
        (lambda name: name.endswith("_input"), feed),
        (lambda name: name.endswith("result"), note),
        (
            "blocks.1.hook_resid_post",
            lambda x, hook: corrupt[hook.name] + now["L1H2"] + now["L0H0"],
        ),
    ]
    found = cp.evaluate_circuit(model, TASK, edges)["circuit"].item()
    assert found == pytest.approx(metric(model, CLEAN, hooks).mean().item(), abs=1e-5)


@settings(max_examples=4)
@given(toys(min_layers=1), st.lists(st.integers(5, 12), min_size=2, max_size=4), st.randoms())
def test_batching_order_and_padding_change_no_effect(model, lengths, random):
    task, order = random_task(lengths), random.sample(range(len(lengths)), len(lengths))
    for call in (
        lambda task, **o: cp.patch(model, task, by_position=["middle", -1], **o).drop(
            columns="token"
        ),
        lambda task, **o: cp.score_edges(model, task, steps=2, **o).sort_values(
            ["source", "target"]
        ),
    ):
        together, apart = call(task), call(task[order], batch_size=1)
        scale = max(1, together["effect"].abs().max()) ** 2
        pd.testing.assert_frame_equal(
            *(t.reset_index(drop=True) for t in (together, apart)), atol=1e-3 * scale
        )


def test_pairs_of_mixed_lengths_are_patched_at_their_named_positions(wired):
    task = cp.Task(["xbydx", "zzzxbydx"], ["ybxdx", "zzzybxdx"], "b", "d", positions={"b": -4})
    table = cp.patch(wired, task, by_position=True).query("effect > 0.4")
    assert table[["label", "position", "token"]].to_numpy().tolist() == [
        ["L0H0", "b", "b"],
        ["L1H0", "end", "x"],
    ]


CALLS = {
    "patch": lambda model, **o: cp.patch(model, TASK, "mlp", **o),
    "gradient": lambda model, **o: cp.patch(model, TASK, "key", method="gradient", **o),
    "paths": lambda model, **o: cp.patch_paths(model, TASK, "MLP1", **o),
    "edges": lambda model, **o: cp.score_edges(model, TASK, steps=2, **o).sort_values(
        ["source", "target"]
    ),
    "circuit": lambda model, **o: cp.evaluate_circuit(
        model, TASK, ["embed->L1H0.v", "L1H0->logits"], **o
    ),
}


@pytest.mark.parametrize("caller", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_half_precision_computes_in_float32_and_the_model_is_left_as_it_was(call, caller):
    model = tiny("llama", attention_dropout=0.5).bfloat16().train()
    weights = list(model.parameters())
    weights[0].requires_grad_(False)
    weights[1].grad = torch.ones_like(weights[1])

    def state():
        modules = [
            (m.training, "forward" in vars(m), len(m._forward_hooks)) for m in model.modules()
        ]
        return modules, [(w.requires_grad, w.dtype, w.tolist(), w.grad is None) for w in weights]

    before = state()
    with caller():
        table = call(model).reset_index(drop=True)
        assert not torch.is_grad_enabled()
    assert state() == before and (weights[1].grad == 1).all() and torch.is_grad_enabled()
    pd.testing.assert_frame_equal(table, call(model.float()).reset_index(drop=True), atol=1e-4)


def test_a_users_hook_is_part_of_the_model_and_one_that_breaks_the_stream_refuses_edges():
    model = tiny("gpt2")
    model.transformer.h[0].mlp.act.register_forward_hook(
        lambda m, x, y: y * torch.arange(6)[:, None]
    )
    expected = hooked_change(model, model.transformer.h[0].attn, (slice(None), 4), "output")
    assert cp.patch(model, TASK, "attention", by_position=4)["effect"][0] == pytest.approx(
        expected, abs=1e-4
    )
    everything = cp.score_edges(model, TASK, steps=1)
    assert cp.evaluate_circuit(model, TASK, everything)["faithfulness"].item() == pytest.approx(
        1, abs=1e-3
    )
    model.transformer.h[0].mlp.register_forward_hook(lambda m, x, y: 3 * y)
    with pytest.raises(cp.UnsupportedModelError, match="every edge kept"):
        cp.score_edges(model, TASK)


def test_patching_inside_an_ablation_is_of_the_ablated_model_unless_it_resamples():
    model = tiny("llama")
    with cp.ablated(model, "L0H1"):
        table = cp.patch(model, TASK, "residual")
        expected = metric(model, CORRUPT).mean().item()
    assert table.attrs["corrupt"] == pytest.approx(expected, abs=1e-5)
    with cp.ablated(model, "L0H1", method="resample"), pytest.raises(cp.InputError, match="donors"):
        cp.patch(model, TASK, "residual")


@pytest.mark.parametrize("module", ["model.layers.0", "lm_head"])
def test_a_users_hook_on_the_last_position_meets_every_prompts_own(module):
    model, task = tiny("llama"), random_task((6, 8, 8))
    model.get_submodule(module).register_forward_hook(
        lambda m, x, y: torch.cat([y[:, :-1], -y[:, -1:]], dim=1)
    )
    logits = [model(torch.tensor(list(ids))[None]).logits[:, -1:] for ids in task.clean]
    expected = logit_differences(torch.cat(logits), task).mean().item()
    assert cp.patch(model, task, "mlp").attrs["clean"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("module", ["h.1.attn", "h.1.mlp", "h.1.ln_1", "h.1.ln_2", "h.0", "ln_f"])
def test_even_a_slight_hook_that_edges_would_miss_is_refused(module):
    def slightly(module, x, y):
        return (0.99 * y[0], *y[1:]) if isinstance(y, tuple) else 0.99 * y

    model = tiny("gpt2")
    model.transformer.get_submodule(module).register_forward_hook(slightly)
    with pytest.raises(cp.UnsupportedModelError, match="every edge kept"):
        cp.score_edges(model, TASK, method="gradient")


def test_steering_between_layers_keeps_the_edges():
    model = tiny("gemma2")
    model.model.layers[0].register_forward_hook(lambda m, x, y: y + torch.arange(32).cos())
    kept = cp.evaluate_circuit(model, TASK, cp.score_edges(model, TASK, method="gradient"))
    assert kept["circuit"].item() == pytest.approx(metric(model, CLEAN).mean().item(), abs=1e-4)


def with_metric(function):
    return cp.Task(CLEAN, CORRUPT, metric=function)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: cp.patch(m, TASK, "heads"), "Did you mean 'head'"),
        (lambda m: cp.patch(m, TASK, "mixer"), "has no mixer"),
        (lambda m: cp.patch(m, TASK, only="L2H0"), "no node .*'L2H0'"),
        (lambda m: cp.patch(m, TASK, only=[]), "only is empty"),
        (lambda m: cp.patch(m, TASK, by_position=[6]), "Pair 0: the clean prompt has 6 tokens"),
        (lambda m: cp.patch(m, TASK, by_position="midle"), "Did you mean 'middle'"),
        (lambda m: cp.patch(m, TASK, "neuron"), r"256 exact patches.*128 forward passes.*gradient"),
        (lambda m: cp.patch(m, cp.Task(CLEAN, CLEAN)), "nothing to patch"),
        (lambda m: cp.patch(m, ["a", "b"]), "must be a cp.Task"),
        (lambda m: cp.patch(m, with_metric(lambda x, i: x[:, :2])), r"returned \(3, 2\)"),
        (lambda m: cp.patch(m, with_metric(lambda x, i: x[:, 0] / (i != 1) * 0)), "Pair 1: .*NaN"),
        (lambda m: cp.patch(m, with_metric(lambda x, i: x[:, 0] * 0)), "no gap"),
        (lambda m: cp.score_edges(m, with_metric(lambda x, i: x[:, 0].detach())), "no gradient"),
        (
            lambda m: cp.patch(m, with_metric("kl"), method="gradient", direction="noise"),
            "kl is zero",
        ),
        (lambda m: cp.score_edges(m, with_metric("kl"), method="gradient"), "integrated"),
        (lambda m: cp.score_edges(m, TASK, only=[("L1H0", "L0H0.q")]), "no edge from L1H0"),
        (lambda m: cp.score_edges(m, TASK, only=[("MPL0", "logits")]), "Did you mean 'MLP0'"),
        (lambda m: cp.patch_paths(m, TASK, "L0H0.q"), "No head comes before"),
        (lambda m: cp.patch_paths(m, TASK, "MLP0", only="L1H0"), "layer 1 do not come before"),
        (lambda m: cp.evaluate_circuit(m, TASK, pd.DataFrame({"lable": []})), "column label"),
        (lambda m: cp.make_task(m, "ioi"), "name comes first"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(cp.InputError, match=message):
        call(tiny("gpt2"))


def test_work_past_the_limit_is_refused_before_the_task_is_run():
    model = random_toy(12, n_heads=12)
    model.add_hook("hook_embed", lambda x, hook: pytest.fail("The model ran."))
    with pytest.raises(cp.InputError, match=r"29,.* exact patches.*20,000.*integrated"):
        cp.score_edges(model, TASK, method="exact")


def test_a_gap_within_its_noise_gets_a_warning():
    with pytest.warns(UserWarning, match="first pair 1.* same tokens"):
        cp.patch("wired-2l", cp.Task(["abca", "xy"], ["cbaa", "xy"], "b"), only="L0H0")
    with pytest.warns(UserWarning, match="does not do this task"):
        cp.patch("toy-1l", cp.make_task("induction", "toy-1l"), only="L0H0")

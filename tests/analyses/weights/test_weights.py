import numpy as np
import pandas as pd
import pytest
import torch
from builders import BILINEAR, FAMILIES, READABLE, random_ids, random_toy, tiny, toy_parts, toys
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Dense, composition, patterns, positivity

import circuit_probe as cp


def close(found, expected, tolerance=2e-4):
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), atol=tolerance, rtol=1e-4)


@settings(max_examples=10)
@given(toys(min_layers=2), st.integers(0, 20))
def test_factored_matrices_equal_dense_ones(model, offset):
    dense = Dense(model)
    qk, ov = dense.QK(1, 2, offset), dense.OV(0, 1)
    close(cp.qk_circuit(model, (1, 2), offset=offset).AB, dense.E @ qk @ dense.E.T)
    via = cp.qk_circuit(model, (1, 2), offset=offset, key_via="L0H1")
    close(via.AB, dense.E @ qk @ (dense.E @ ov).T)
    close(cp.ov_circuit(model, "L0H1").AB, dense.E @ ov @ dense.U)
    products = {"Q": ov @ dense.QK(1, 2), "K": dense.QK(1, 2) @ ov.T, "V": ov @ dense.OV(1, 2)}
    for kind, expected in products.items():
        close(cp.virtual_weights(model, (0, 1), (1, 2), kind).AB, expected)


@given(toys())
def test_copying_and_composition_equal_dense_calculations(model):
    dense = Dense(model)
    for row in cp.copying_scores(model).itertuples():
        ov = dense.OV(row.layer, row.head)
        close(
            [row.copying, row.copying_residual],
            [positivity(dense.E @ ov @ dense.U), positivity(ov)],
        )
    table, layers = cp.composition_scores(model), model.cfg.n_layers
    assert len(table) == 3 * 9 * layers * (layers - 1) // 2
    for row in table.itertuples():
        ov, qk = dense.OV(row.source_layer, row.source_head), dense.QK(row.layer, row.head)
        pair = {"Q": (ov, qk), "K": (qk, ov.T), "V": (ov, dense.OV(row.layer, row.head))}[row.kind]
        term = positivity(dense.E @ qk @ ov.T @ dense.E.T) if row.kind == "K" else np.nan
        close([row.score, row.excess + 16**-0.5], [composition(*pair)] * 2)
        close(row.induction_term, term, 2e-3)


@given(toys(min_layers=1))
def test_subspaces_equal_dense_calculations(model):
    dense, kind = Dense(model), model.cfg.positional_embedding_type

    def rank(matrix):
        squares = torch.linalg.svdvals(matrix) ** 2
        return squares.sum() ** 2 / (squares**2).sum()

    for row in cp.subspaces(model).itertuples():
        qk, ov = dense.QK(row.layer, row.head), dense.OV(row.layer, row.head)
        positions = np.nan
        if kind == "standard":
            positions = composition(model.W_pos.detach().double() @ dense.write, qk)
        elif kind == "shortformer":
            positions = composition(model.W_pos.detach(), model.QK[row.layer, row.head].AB.detach())
        expected = [rank(qk), rank(ov), composition(dense.E, ov), positions]
        close(row[4:], [*expected, composition(ov, dense.U), -positivity(ov)])


@given(toys(min_layers=1, max_layers=1))
def test_the_positional_profile_is_the_real_pattern_on_mean_embeddings(model):
    table = cp.positional_profile(model, seq_len=12)
    model.W_E.data[:] = model.W_E.mean(0)
    pattern = patterns(model, [1] * 12)[0, :, 1:, 1:]
    close(table["attention"], [p.diagonal(-offset).mean() for p in pattern for offset in range(11)])


@given(toys(min_layers=0, max_layers=0))
def test_bigrams_are_a_zero_layer_models_output_without_positions(model):
    if model.cfg.positional_embedding_type != "rotary":
        model.W_pos.data.zero_()
    best = model(torch.arange(50)[:, None])[:, 0].detach().softmax(-1).topk(3)
    table = cp.bigrams(model, top_k=3)
    assert table["next_token_id"].tolist() == best.indices.flatten().tolist()
    close(table["probability"], best.values.flatten(), 1e-6)


@given(toys(min_layers=1, max_layers=1), st.booleans())
def test_skip_trigrams_predict_real_attention_and_logits_and_are_the_best_triples(model, weighted):
    if model.cfg.positional_embedding_type != "rotary":
        model.W_pos.data.zero_()
    model.cfg.use_attn_result = True
    model.requires_grad_(False)
    pairs = torch.cartesian_prod(torch.arange(50), torch.arange(50))
    scores = model.run_with_cache(pairs)[1]["attn_scores", 0][:, 1, 1, 0].view(50, 50)
    qk = scores - (scores.mean(0) if model.cfg.bos_token_id is None else scores[0])

    # Alone, a source attends to itself, so the head writes just what it makes of that token.
    written = model.run_with_cache(torch.arange(50)[:, None])[1]["result", 0][:, 0, 1]
    attn, norm = model.blocks[0].attn, model.blocks[0].ln1
    constant = (norm(torch.zeros(16)) @ attn.W_V[1] + attn.b_V[1]) @ attn.W_O[1]
    ov = (written - constant) @ Dense(model).U.float()

    counts = torch.arange(1.0, 51)
    p = (counts / counts.sum()) ** 0.1 if weighted else torch.ones(50)
    expected = (qk.clamp(min=0) * p[:, None] * p)[:, :, None] * ov.clamp(min=0)[:, None]
    options = {"top_k": 7, "frequencies": counts if weighted else None}
    for sources, best in ((None, expected.amax((1, 2))), ([9], expected[9].flatten())):
        table = cp.skip_trigrams(model, "L0H1", sources=sources, **options)
        source, destination, output = (
            table[f"{x}_id"].tolist() for x in ("source", "destination", "output")
        )
        close(table["qk"], qk[source, destination])
        close(table["ov"], ov[source, output])
        best = best.topk(7).values
        close(table["score"], best[best > 0])


@pytest.mark.parametrize("positions", ["standard", "rotary"])
def test_a_folded_model_gives_the_same_tables(positions):
    state, config = toy_parts(2, "LN", positions)
    folded = {name: value.clone() for name, value in state.items() if "ln" not in name}
    readers = [(f"blocks.{i}.ln1", f"blocks.{i}.attn.%s_{x}") for i in (0, 1) for x in "QKV"]
    for norm, name in [*readers, ("ln_final", "unembed.%s_U")]:
        folded[name % "b"] += state[f"{norm}.b"] @ state[name % "W"]
        folded[name % "W"] *= state[f"{norm}.w"][:, None]
    before = cp.load(state, config=config)
    after = cp.load(folded, config=config | {"normalization_type": "LNPre"})
    torch.testing.assert_close(after(random_ids(9)), before(random_ids(9)))
    for read in (
        *(cp.bigrams, cp.skip_trigrams, cp.copying_scores, cp.composition_scores),
        *(cp.subspaces, cp.positional_profile),
    ):
        pd.testing.assert_frame_equal(read(after), read(before), atol=1e-4)
    assert all(torch.equal(value, state[name]) for name, value in before.state_dict().items())


def test_the_wired_circuit_shows_in_its_weights(wired):
    table = cp.composition_scores(wired)
    best = table.loc[table["score"].idxmax()]
    assert (best["source_label"], best["label"], best["kind"]) == ("L0H0", "L1H0", "K")
    assert best["induction_term"] > 0.99
    assert cp.copying_scores(wired).set_index("label").loc["L1H0", "copying"] > 0.99
    profile = cp.positional_profile(wired).query("attention > 0.9")
    assert profile[["label", "offset"]].to_numpy().tolist() == [["L0H0", 1], ["L1H1", 39]]


@pytest.mark.parametrize("family", READABLE)
def test_each_family_reproduces_its_real_first_layer(family):
    model = tiny(family, "eager")
    table = cp.positional_profile(model, seq_len=12).query("layer == 0")
    embedding = model.get_input_embeddings().weight.data
    embedding[:] = embedding.mean(0)
    pattern = patterns(model, [1] * 12)[0, :, 1:, 1:]
    close(table["attention"], [p.diagonal(-offset).mean() for p in pattern for offset in range(11)])


def test_half_precision_weights_are_read_in_float32():
    model = tiny("llama").bfloat16()
    table = cp.copying_scores(model, embedding="effective")
    assert model.dtype == torch.bfloat16
    pd.testing.assert_frame_equal(table, cp.copying_scores(model.float(), embedding="effective"))


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in BILINEAR])
def test_a_score_that_is_not_bilinear_is_refused_with_its_cause(family):
    cause = "soft cap" if family == "gemma2" else "normalises"
    for read in (cp.composition_scores, cp.skip_trigrams, cp.subspaces):
        with pytest.raises(cp.UnsupportedModelError, match=f"{cause}.*not bilinear"):
            read(tiny(family))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: cp.bigrams(m, ["ab"]), r"not one token: its pieces are \['a', 'b'\]"),
        (lambda m: cp.bigrams(m, top_k=0), "top_k"),
        (lambda m: cp.skip_trigrams(m, frequencies=[1, 2]), "frequencies"),
        (lambda m: cp.copying_scores(m, embedding="mlp"), "embedding"),
        (lambda m: cp.virtual_weights(m, "L1H0", "L0H0", "K"), "earlier layer"),
        (lambda m: cp.qk_circuit(random_toy(positions="rotary"), "L0H0"), "offset="),
        (lambda m: cp.bigrams(random_toy(0, d_vocab=9000), top_k=9000), "limit"),
    ],
)
def test_bad_input_is_named(wired, call, message):
    with pytest.raises(cp.InputError, match=message):
        call(wired)


def test_a_token_is_not_confused_with_its_twin_that_starts_with_a_space():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = ["<unk>", "▁a", "▁ing", "ing"]
    tokenizer = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(pieces)}, "<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    table = cp.bigrams(random_toy(0), ["ing", " ing"], top_k=1, tokenizer=tokenizer)
    assert table[["token", "token_id"]].to_numpy().tolist() == [["ing", 3], [" ing", 2]]


def test_a_named_source_that_was_never_seen_still_has_its_triples():
    model, counts = random_toy(1), torch.ones(50)
    seen = cp.skip_trigrams(model, "L0H1", sources=[9], frequencies=counts).query(
        "destination_id != 9"
    )
    counts[9] = 0
    unseen = cp.skip_trigrams(model, "L0H1", sources=[9], frequencies=counts)[: len(seen)]
    assert unseen["output_id"].tolist() == seen["output_id"].tolist() != []
    assert not unseen["score"].any()

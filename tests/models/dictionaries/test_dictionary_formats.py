"""Real SAE Lens and sparsify dictionaries, trained briefly, as objects and as saved folders."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from builders import FAMILIES, random_ids, tiny
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import circuit_probe as cp

pytestmark = pytest.mark.filterwarnings("error:The dictionary for", "ignore:\\sThis SAE has")

TOKENS = random_ids(16, 17, high=60)
CLOSE = {"atol": 1e-3, "rtol": 1e-3}
SIZES = {"d_in": 32, "d_sae": 64}


# They take seconds to import, which only the worker that runs this file should spend.
@pytest.fixture(scope="module")
def sae_lens():
    import sae_lens

    return sae_lens


@pytest.fixture(scope="module")
def sparsify():
    import sparsify

    return sparsify


@pytest.fixture(scope="module")
def model():
    return tiny("gpt2")


@pytest.fixture(scope="module")
def seen(model):
    """Activations from plain hooks, a row for each token."""
    block, found = model.transformer.h[1], {}
    with (
        block.register_forward_pre_hook(lambda _, a: found.update(L1=a[0])),
        block.ln_2.register_forward_pre_hook(lambda _, a: found.update(before_norm=a[0])),
        block.mlp.register_forward_hook(lambda _, a, y: found.update(mlp_input=a[0], MLP1=y)),
        torch.no_grad(),
    ):
        model(TOKENS)
    return {name: x.flatten(0, 1) for name, x in found.items()}


def trained(dictionary, x, target=None, steps=60):
    """Every weight is first moved off its starting value, so that ignoring one would show."""
    torch.manual_seed(0)
    for weight in dictionary.parameters():
        weight.data = torch.randn(weight.shape) / 6
    optimiser = torch.optim.Adam(dictionary.parameters(), 0.02)
    for _ in range(steps):
        output = dictionary(x)
        optimiser.zero_grad()
        (
            getattr(output, "sae_out", output) - (x if target is None else target)
        ).square().mean().backward()
        optimiser.step()
    return dictionary.requires_grad_(False)


def sae_lens_dictionary(sae_lens, name, hook="blocks.1.hook_resid_pre", metadata=(), **settings):
    described = sae_lens.saes.sae.SAEMetadata(hook_name=hook, **dict(metadata))
    settings |= {"d_out": 32, "apply_b_dec_to_input": False} if "Transcoder" in name else {}
    config = getattr(sae_lens, f"{name}Config")(**SIZES | settings, metadata=described)
    return getattr(sae_lens, name)(config)


def assert_reads_as(model, place, sources, features, output, target):
    """Its features, error and explained variance are those that its own library computes."""
    real = (target - output).view(16, 17, -1)[:, 1:], target.view(16, 17, -1)[:, 1:]
    explained = 1 - real[0].square().sum() / (real[1] - real[1].mean((0, 1))).square().sum()
    assert explained > 0.5 and (features == 0).any()
    for source in sources:
        found = cp.with_features(model, {place: source}, TOKENS)
        assert found.dictionaries[0].explained_variance == pytest.approx(explained.item(), abs=1e-3)
        recorded = cp.record(found, TOKENS, [f"{place}.F", f"{place}.error"])
        assert_close(recorded[f"{place}.F"], features, **CLOSE)
        assert_close(recorded[f"{place}.error"], target - output, **CLOSE)
    return found


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("StandardSAE", {}),
        ("StandardSAE", {"apply_b_dec_to_input": False, "normalize_activations": "layer_norm"}),
        ("GatedSAE", {"normalize_activations": "constant_norm_rescale"}),
        ("JumpReLUSAE", {}),
        ("TopKSAE", {"k": 16, "rescale_acts_by_decoder_norm": True}),
        ("AbsTopKSAE", {"k": 16}),
    ],
)
def test_an_sae_lens_autoencoder_computes_what_it_does_there(
    sae_lens, model, seen, tmp_path, name, settings
):
    x = seen["L1"]
    sae = trained(sae_lens_dictionary(sae_lens, name, **settings), x)
    sae.save_model(tmp_path)
    found = assert_reads_as(model, "L1", [sae, tmp_path], sae.encode(x), sae(x), x)
    with cp.edited(found, cp.Edit("L1.F", scale=0.5)):
        edited = cp.record(found, TOKENS, "L1")["L1"]
    assert_close(edited, x + sae.decode(sae.encode(x) / 2) - sae(x), **CLOSE)


@pytest.mark.parametrize(
    ("name", "hook"),
    [("Transcoder", "ln2.hook_normalized"), ("JumpReLUSkipTranscoder", "mlp.hook_in")],
)
def test_an_sae_lens_transcoder_reads_before_or_after_the_norms_gain(
    sae_lens, model, seen, tmp_path, name, hook
):
    scaled = torch.nn.functional.layer_norm(seen["before_norm"], (32,))
    x, target = scaled if "normalized" in hook else seen["mlp_input"], seen["MLP1"]
    output = {"hook_name_out": "blocks.1.hook_mlp_out"}
    coder = trained(sae_lens_dictionary(sae_lens, name, f"blocks.1.{hook}", output), x, target)
    coder.save_model(tmp_path)
    assert_reads_as(model, "MLP1", [coder, str(tmp_path)], coder.encode(x), coder(x), target)


@pytest.mark.parametrize(
    ("place", "folder", "settings"),
    [
        ("L1", "h.0", {}),
        ("MLP1", "h.1.mlp", {"activation": "groupmax"}),
        ("MLP1", "h.1.mlp", {"transcode": True, "skip_connection": True}),
    ],
)
def test_a_sparsify_coder_computes_what_it_does_there(
    sparsify, model, seen, tmp_path, place, folder, settings
):
    target = seen[place]
    x = seen["mlp_input"] if "transcode" in settings else target
    config = sparsify.SparseCoderConfig(num_latents=64, k=16, **settings)
    coder = trained(sparsify.SparseCoder(32, config), x, target)
    coder.save_to_disk(tmp_path / folder)
    sparsify.SparseCoder(32, config).save_to_disk(tmp_path / "h.1")
    values, indices, _ = coder.encode(x)
    features = torch.zeros(len(x), 64).scatter(1, indices, values)
    sources = [coder, tmp_path / folder, tmp_path]
    assert_reads_as(model, place, sources, features, coder(x).sae_out, target)
    with pytest.raises(cp.InputError, match='trained on h.1, which is the place "final"'):
        cp.with_features(model, {place: tmp_path / "h.1"})
    with pytest.raises(cp.InputError, match=f"Add one of these to its name: .*{folder}"):
        cp.with_features(model, {"ATTN0": tmp_path})


def test_centring_follows_the_config_or_is_found_by_trying_both(sae_lens, seen):
    shifted = tiny("gpt2")
    shifted.transformer.wpe.weight.data += 20  # No LayerNorm sees this, and centring removes it.
    centred = seen["L1"] - seen["L1"].mean(1, keepdim=True)
    sae = trained(sae_lens_dictionary(sae_lens, "StandardSAE"), centred)
    for says in (True, None, False):
        loading = None if says is None else {"center_writing_weights": says}
        sae.cfg.metadata.model_from_pretrained_kwargs = loading
        for model in (shifted, tiny("gpt2")) if says is not False else (shifted,):
            found = cp.with_features(model, {"L1": sae}, TOKENS)
            assert_close(cp.record(found, TOKENS, "L1.F")["L1.F"], sae.encode(centred), **CLOSE)
    with pytest.warns(UserWarning, match="of the variance there"):
        found = cp.with_features(shifted, {"L1": sae}, TOKENS, centre=False)
    assert not found.dictionaries[0].centred
    with pytest.warns(UserWarning, match="for another place or model"):
        cp.with_features(tiny("llama"), {"L1": sae_lens_dictionary(sae_lens, "StandardSAE")})


def test_a_small_dictionary_that_was_not_centred_is_not_taken_for_centred(sae_lens, model, seen):
    x = seen["L1"]
    sae = trained(sae_lens_dictionary(sae_lens, "StandardSAE", d_sae=8), x)
    assert_reads_as(model, "L1", [sae], sae.encode(x), sae(x), x)


def around(model, path):
    """A module's input and output."""
    found = []
    hook = model.base_model.get_submodule(path).register_forward_hook(
        lambda _, a, y: found.extend([(*a, None)[0], y[0] if isinstance(y, tuple) else y])
    )
    with hook, torch.no_grad():
        model(TOKENS)
    return [x if x is None else x.flatten(0, 1) for x in found]


def sparsify_coder(sparsify, model, path, folder, k=16, **settings):
    """Trained as sparsify's trainer would on that hookpoint. Gives its features and output too."""
    x, target = around(model, path)
    x = x if settings.get("transcode") else target
    config = sparsify.SparseCoderConfig(num_latents=4 * k, k=k, **settings)
    coder = trained(sparsify.SparseCoder(32, config), x, target)
    coder.save_to_disk(folder / path)
    values, indices, _ = coder.encode(x)
    return coder, torch.zeros(len(x), 4 * k).scatter(1, indices, values), coder(x).sae_out, target


@pytest.mark.parametrize(("place", "part"), [("MLP1", "mlp"), ("ATTN1", "self_attn")])
def test_a_multiplier_after_the_module_is_undone(sparsify, tmp_path, monkeypatch, place, part):
    monkeypatch.setitem(FAMILIES, "granite", FAMILIES["llama"] | {"residual_multiplier": 0.22})
    model = tiny("granite")
    coder, features, output, target = sparsify_coder(sparsify, model, f"layers.1.{part}", tmp_path)
    found = assert_reads_as(model, place, [tmp_path, coder], features, 0.22 * output, 0.22 * target)
    with cp.edited(found, cp.Edit(f"{place}.F", set=0)):
        edited = cp.record(found, TOKENS, place)[place]
    assert_close(edited, 0.22 * (target - output + coder.b_dec), **CLOSE)


@pytest.mark.parametrize(
    ("family", "place", "path"),
    [
        ("gemma2", "MLP1", "layers.1.mlp"),
        ("olmo2", "ATTN1", "layers.1.self_attn"),
        ("gpt2", "L0", "wte"),
        ("llama", "ATTN1", "layers.1.post_attention_layernorm"),
        ("llama", "L1", "layers.1"),
        ("gpt2", "MLP0", "h.0"),
    ],
)
def test_a_module_that_does_not_give_the_place_is_refused(sparsify, tmp_path, family, place, path):
    model = tiny(family)
    coder, *_ = sparsify_coder(sparsify, model, path, tmp_path)
    with pytest.raises(cp.InputError, match=f"trained on {path}, which"):
        cp.with_features(model, {place: tmp_path / path}, TOKENS)
    with pytest.raises(cp.InputError, match="another tensor|unclear what"):
        cp.with_features(model, {place: coder}, TOKENS)


@pytest.mark.parametrize(
    ("family", "place", "path"),
    [("gemma2", "ATTN1", "layers.1.post_attention_layernorm"), ("llama", "L0", "embed_tokens")],
)
def test_a_module_that_gives_the_place_is_read(sparsify, tmp_path, family, place, path):
    model = tiny(family)
    coder, *expected = sparsify_coder(sparsify, model, path, tmp_path)
    assert_reads_as(model, place, [tmp_path, coder], *expected)


@pytest.mark.parametrize(
    ("place", "path", "transcode"),
    [("L1", "h.0", False), ("MLP1", "h.1.mlp", False), ("MLP1", "h.1.mlp", True)],
)
def test_a_poor_dictionary_in_its_place_only_warns(
    sparsify, model, tmp_path, place, path, transcode
):
    coder, features, *_ = sparsify_coder(sparsify, model, path, tmp_path, 1, transcode=transcode)
    own = SimpleNamespace(
        encode=lambda x: torch.zeros(len(x), 4).scatter(1, *coder.encode(x)[1::-1]),
        decode=lambda features: features @ coder.W_dec + coder.b_dec,
    )
    for source in (coder, own):
        with pytest.warns(UserWarning, match=r"explains [1-4]\d% of the variance"):
            found = cp.with_features(model, {place: source}, TOKENS)
        assert_close(cp.record(found, TOKENS, f"{place}.F")[f"{place}.F"], features, **CLOSE)


def test_the_same_features_do_not_excuse_a_transcoder_of_another_tensor(sae_lens):
    model, output = tiny("gemma2"), {"hook_name_out": "blocks.1.mlp.hook_out"}
    made = sae_lens_dictionary(sae_lens, "Transcoder", "blocks.1.mlp.hook_in", output)
    with pytest.raises(cp.InputError, match="another tensor.*before a norm"):
        cp.with_features(model, {"MLP1": trained(made, *around(model, "layers.1.mlp"))}, TOKENS)


def test_a_seeds_folder_and_a_config_with_no_kind_are_understood(sparsify, model, tmp_path):
    _, *expected = sparsify_coder(sparsify, model, "h.1.mlp", tmp_path / "old", transcode=True)
    folder = shutil.copytree(tmp_path / "old/h.1.mlp", tmp_path / "run/h.1.mlp/seed0")
    config = json.loads((folder / "cfg.json").read_text())
    del config["transcode"]
    (folder / "cfg.json").write_text(json.dumps(config))
    assert_reads_as(model, "MLP1", [folder, tmp_path / "run"], *expected)
    with pytest.raises(cp.InputError, match='which is the place "MLP1"'):
        cp.with_features(model, {"MLP0": folder}, TOKENS)


def test_a_hook_with_two_meanings_is_read_as_it_was_trained(sae_lens, model, seen):
    def coder(x):
        made = sae_lens_dictionary(sae_lens, "Transcoder", "blocks.1.hook_mlp_in")
        return trained(made, x, seen["MLP1"])

    x, after = seen["mlp_input"], coder(seen["mlp_input"])
    assert_reads_as(model, "MLP1", [after], after.encode(x), after(x), seen["MLP1"])
    with pytest.raises(cp.InputError, match="another tensor.*reads before the norm,"):
        cp.with_features(model, {"MLP1": coder(seen["before_norm"])}, TOKENS)
    with pytest.raises(cp.InputError, match="hook_embed, which .* is not a place"):
        cp.with_features(model, {"L0": sae_lens_dictionary(sae_lens, "StandardSAE", "hook_embed")})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("TopKSAE", {"normalize_activations": "expected_average_only_in", "k": 16}),
        ("GatedSAE", {"normalize_activations": "covariance_whitening"}),
    ],
)
def test_a_checkpoints_scaler_is_applied(sae_lens, model, seen, tmp_path, name, settings):
    x, scaler = seen["L1"], sae_lens.training.activation_scaler.ActivationScaler()
    whitens = name == "GatedSAE"
    (scaler.estimate_whitening if whitens else scaler.estimate_scaling_factor)(32, iter([x]), 1)
    sae = sae_lens_dictionary(sae_lens, name, apply_b_dec_to_input=not whitens, **settings)
    trained(sae, scaler(x)).save_model(tmp_path)
    for source in (sae, tmp_path):
        with pytest.raises(cp.InputError, match="no activation_scaler.json gives the scale"):
            cp.with_features(model, {"L1": source}, TOKENS)
    scaler.save(str(tmp_path / "activation_scaler.json"))
    output = scaler.unscale(sae(scaler(x)))
    assert_reads_as(model, "L1", [tmp_path], sae.encode(scaler(x)), output, x)


def test_a_few_huge_tokens_do_not_make_the_explained_variance():
    model, packed = tiny("llama"), TOKENS.clone()
    packed[:, 8] = 0
    embedding = model.model.embed_tokens.weight.data
    embedding[0] *= 1000
    along = embedding[:1] / embedding[0].norm()
    one = SimpleNamespace(encode=lambda x: x @ along.T, decode=lambda features: features @ along)
    with pytest.warns(UserWarning, match="of the variance there"):
        found = cp.with_features(model, {"L0": one}, packed).dictionaries[0]
    x = embedding[packed[:, 1:][packed[:, 1:] != 0]]
    expected = 1 - (x - x @ along.T @ along).square().sum() / (x - x.mean(0)).square().sum()
    assert found.explained_variance == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("StandardSAE", {"d_in": 16}, "is 16 wide, but L1 of .* is 32 wide"),
        ("StandardSAE", {"hook": "blocks.0.hook_resid_pre"}, 'which is the place "L0"'),
        ("StandardSAE", {"hook": "blocks.1.hook_mlp_out"}, 'which is the place "MLP1"'),
        ("StandardSAE", {"hook": "blocks.1.attn.hook_z"}, "trained on blocks.1.attn.hook_z"),
        ("Transcoder", {"hook": "blocks.1.hook_resid_mid"}, "after the norm"),
        ("BatchTopKTrainingSAE", {"k": 2}, "save_inference_model"),
    ],
)
def test_an_sae_lens_dictionary_for_elsewhere_is_refused(sae_lens, model, name, settings, message):
    with pytest.raises(cp.InputError, match=message):
        cp.with_features(model, {"L1": sae_lens_dictionary(sae_lens, name, **settings)})


@pytest.fixture(scope="module")
def original(sae_lens, seen, tmp_path_factory):
    sae = trained(sae_lens_dictionary(sae_lens, "TopKSAE", k=16), seen["L1"])
    return sae.save_model(tmp_path_factory.mktemp("sae"))[0].parent


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "blocks.1.hook_resid_pre")


def test_a_config_from_before_sae_lens_6_is_read_as_it_reads_it(sae_lens, model, seen, saved):
    older = SIZES | {"dtype": "float32", "hook_point": "blocks.0.hook_resid_post"}
    older |= {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 15}}
    (saved / "cfg.json").write_text(json.dumps(older | {"normalize_activations": False}))
    sae, x = sae_lens.SAE.load_from_disk(saved).requires_grad_(False), seen["L1"]
    assert_reads_as(model, "L1", [saved, saved / "cfg.json"], sae.encode(x), sae(x), x)


def test_a_hub_name_is_read_through_the_hubs_cache(model, saved, tmp_path, monkeypatch):
    repository = tmp_path / "cache" / "models--someone--saes"
    shutil.copytree(saved, repository / "snapshots" / ("a" * 40) / saved.name)
    shutil.copytree(saved, repository / "snapshots" / ("a" * 40) / "runs/k:16 [v2]")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    names = (saved, "someone/saes", f"someone/saes/{saved.name}", "someone/saes/runs/k:16 [v2]")
    assert len({repr(cp.with_features(model, {"L1": name}, TOKENS)) for name in names}) == 1
    with pytest.raises(cp.InputError, match="'someone/else', which is not a folder here"):
        cp.with_features(model, {"L1": "someone/else"})


def rewrite(folder, config=(), without="", **weights):
    files = folder / "cfg.json", folder / "sae_weights.safetensors"
    files[0].write_text(json.dumps(json.loads(files[0].read_text()) | dict(config)))
    kept = {name: x.clone() for name, x in load_file(files[1]).items() if name != without}
    save_file(kept | weights, files[1])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "cfg.json").unlink(), "has no cfg.json"),
        (lambda f: (f / "cfg.json").write_text("{"), "cfg.json cannot be read"),
        (lambda f: (f / "cfg.json").write_text("[]"), "is not a config"),
        (lambda f: (f / "sae_weights.safetensors").write_bytes(b"cut"), "safetensors cannot be"),
        (lambda f: (f / "sae_weights.safetensors").rename(f / "sae.pt"), "could run code"),
        (lambda f: rewrite(f, {"architecture": "temporal"}), "'temporal', which is not read"),
        (lambda f: (f / "cfg.json").write_text('{"k": 16}'), 'k=16, but no "architecture"'),
        (lambda f: rewrite(f, {"k": 65}), "k=65, for 64 features"),
        (lambda f: rewrite(f, without="b_enc"), "lack b_enc"),
        (lambda f: rewrite(f, b_enc=torch.zeros(3)), r"b_enc has the shape \(3,\)"),
        (lambda f: rewrite(f, b_enc=torch.full((64,), torch.nan)), "b_enc holds NaN"),
        (lambda f: rewrite(f, threshold=torch.ones(64)), "'threshold', which its config"),
    ],
)
def test_a_damaged_folder_gets_an_error_that_names_the_cause(model, saved, damage, message):
    damage(saved)
    with pytest.raises(cp.InputError, match=f"dictionary for L1 cannot be used: .*{message}"):
        cp.with_features(model, {"L1": saved})

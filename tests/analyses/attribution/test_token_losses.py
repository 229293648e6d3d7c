import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from builders import random_ids, random_toy, tiny
from chat_templates import chat, chat_model

import circuit_probe as cp

PROMPTS = [random_ids(n, high=4, seed=n) - 1 for n in (12, 30, 21)]


@torch.no_grad()
def plain_losses(model):
    return [
        F.cross_entropy(model(p[None]).logits[0, :-1], p[1:], reduction="none") for p in PROMPTS
    ]


def test_each_tokens_loss_is_the_models_own_with_and_without_heads():
    model, heads = tiny("llama"), ["L1H0", "L1H2"]
    table = cp.token_losses(model, PROMPTS, ablate=heads, batch_size=2)
    clean = torch.cat(plain_losses(model))
    with cp.ablated(model, heads, reference=PROMPTS):
        ablated = torch.cat(plain_losses(model))
    found = table[["loss", "loss_ablated", "loss_change"]].T
    np.testing.assert_allclose(found, torch.stack([clean, ablated, ablated - clean]), atol=1e-5)
    rows = []
    for index, ids in enumerate(PROMPTS):
        pairs = list(zip(ids.tolist(), ids[1:].tolist(), strict=False))
        rows += [[index, i, *pair, pair in pairs[:i]] for i, pair in enumerate(pairs)]
    columns = ["prompt_index", "position", "token_id", "next_token_id", "induction_predicts"]
    assert table[columns].to_numpy().tolist() == rows


def test_the_wired_head_matters_just_where_induction_predicts(wired):
    table = cp.token_losses(wired, "abcdabce", ablate="L1H0", method="zero")
    predicted = table[table["induction_predicts"]]
    assert list(predicted["token"] + predicted["next_token"]) == ["ab", "bc"]
    assert predicted["loss_change"].min() > 5 > 0.01 > predicted["loss"].max()
    assert table.loc[~table["induction_predicts"], "loss_change"].max() < 0.01


def test_a_prompt_of_one_token_has_no_row():
    assert cp.token_losses(random_toy(), [[1], [1, 2]], batch_size=1)["prompt_index"].item() == 1


@pytest.mark.parametrize("method", ["mean", "resample"])
def test_the_ablated_in_context_score_is_paired_by_prompt(method):
    model, windows = tiny("gpt2"), {"early": (1, 4), "late": (8, 12)}
    table = cp.in_context_score(model, PROMPTS, ablate="L0H1", method=method, **windows)

    def scores():
        return np.array([loss[7:11].mean() - loss[:3].mean() for loss in plain_losses(model)])

    with cp.ablated(model, "L0H1", method=method, reference=PROMPTS):
        ablated = scores()
    change = ablated - scores()
    expected = [ablated.mean(), change.mean(), change.std(ddof=1) / 3**0.5]
    np.testing.assert_allclose(table.iloc[0, 4:], expected, atol=1e-5)
    pd.testing.assert_frame_equal(table.iloc[:, :4], cp.in_context_score(model, PROMPTS, **windows))


def test_a_method_with_no_heads_to_ablate_is_refused(wired):
    with pytest.raises(cp.InputError, match="Name its heads in ablate"):
        cp.token_losses(wired, "abab", method="zero")


REPLIES = ["Paris" + " one two" * 5, "Madrid" + " red blue cat" * 7]
CHATS = [chat("What is the capital of France?", REPLIES[0]), chat("Spain", REPLIES[1])]


@torch.no_grad()
def reply_losses(model):
    """Each chat's, on the tokens that follow the template's opening of the reply."""
    found, tokenizer = [], model.tokenizer
    for asked, reply in CHATS:
        start = tokenizer.apply_chat_template([asked], add_generation_prompt=True, tokenize=False)
        before, after = (tokenizer.encode(text) for text in (start, reply["content"]))
        logits = model(torch.tensor([before + after])).logits[0, len(before) - 1 : -1]
        found.append(F.cross_entropy(logits, torch.tensor(after), reduction="none").numpy())
    return found


def test_averaged_losses_count_the_assistants_tokens():
    class Losses(cp.Pass):
        def on_loss(self, view):
            self.mean = float(view.loss.nanmean(1).mean())

    model, seen = chat_model(), Losses()
    clean = reply_losses(model)
    with cp.ablated(model, "L1H0", method="zero"):
        ablated = reply_losses(model)
    means = [np.mean([each.mean() for each in losses]) for losses in (clean, ablated)]
    for positions in (None, "reply", "generated", cp.Span(REPLIES)):
        table = cp.ablate_heads(model, "L1H0", CHATS, method="zero", positions=positions)
        np.testing.assert_allclose(table[["loss_clean", "loss_ablated"]].iloc[0], means, atol=1e-4)
    cp.run(model, CHATS, seen)
    assert seen.mean == pytest.approx(means[0], abs=1e-4)
    whole, listed = (cp.token_losses(model, CHATS, positions=at) for at in (None, "reply"))
    for table in (whole.query("role == 'assistant'"), listed):
        np.testing.assert_allclose(table["loss"], np.concatenate(clean), atol=1e-4)

    assert list(map(len, clean)) == [12, 24]
    expected = np.mean([clean[0][-1] - clean[0][1], clean[1][-2:].mean() - clean[1][2:4].mean()])
    assert cp.in_context_score(model, CHATS)["score"].item() == pytest.approx(expected, abs=1e-4)
    table = cp.in_context_score(model, CHATS, early="user", late="reply")
    user = whole.query("role == 'user'").groupby("prompt_index")["loss"].mean().mean()
    np.testing.assert_allclose(table.iloc[0, :2], [user, means[0]], atol=1e-4)


def test_a_chat_that_comes_as_text_or_ids_has_the_same_roles_and_losses():
    class Losses(cp.Pass):
        def on_loss(self, view):
            self.counted = view.loss[~view.loss.isnan()]

    model, seen, recorded = chat_model(), Losses(), cp.Activations("L1")
    text = model.tokenizer.apply_chat_template(CHATS, tokenize=False)  # Each reply is closed.
    batch, clean = model.tokenizer(text, padding=True, return_tensors="pt"), reply_losses(model)
    for given in (text, batch):
        table = cp.token_losses(model, given).query("role == 'assistant'")
        np.testing.assert_allclose(table["loss"], np.concatenate(clean), atol=1e-4)
        mean = cp.ablate_heads(model, "L1H0", given)["loss_clean"].item()
        assert mean == pytest.approx(np.mean([each.mean() for each in clean]), abs=1e-4)
    with cp.attach(model, seen, recorded):
        model(**batch)
    np.testing.assert_allclose(seen.counted, np.concatenate(clean), atol=1e-4)
    assert "".join(recorded.index.query("role == 'assistant'")["token"]) == "".join(REPLIES)
    assert "role" not in cp.token_losses(model, [text[0], "The user and the assistant"])


def test_a_mean_of_nothing_or_of_unlike_things_is_refused():
    model = chat_model()
    for chats, positions, message in [
        ([chat("Yes", "")], None, "reply is empty"),
        ([CHATS[0], chat("Yes")], None, "prompt 1 has none"),
        (CHATS, "system", "has no system message"),
        (CHATS, 0, "nothing predicts the first"),
    ]:
        with pytest.raises(cp.InputError, match=message):
            cp.ablate_heads(model, "L1H0", chats, positions=positions)
    with pytest.raises(cp.InputError, match="none of the assistant's tokens"):
        cp.in_context_score(model, CHATS, early=(1, 4))

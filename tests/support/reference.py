"""Slow, plain calculations from the definitions, which share no code with the package."""

import numpy as np
import torch
from builders import SCORES


def targets(name, tokens, i):
    copies = [j for j in range(i) if tokens[j] == tokens[i]]
    found = {"previous_token": [i - 1], "duplicate_token": copies}
    return [j for j in found.get(name, [j + 1 for j in copies]) if j > 0]


def sequence_score(name, tokens, pattern):
    """`pattern` is `[..., query, key]`."""
    wanted = [(i, targets(name, tokens, i)) for i in range(len(tokens))]
    found = [pattern[..., i, keys].sum(-1) for i, keys in wanted if keys]
    return np.mean(found, axis=0) if found else np.full(pattern.shape[:-2], np.nan)


@torch.no_grad()
def patterns(model, tokens):
    """`[layer, head, query, key]` for one sequence, as the model's own library reports it."""
    tokens = torch.as_tensor(tokens)[None]
    if hasattr(model, "run_with_cache"):
        _, cache = model.run_with_cache(tokens)
        return np.stack([cache["pattern", i][0].numpy() for i in range(model.cfg.n_layers)])
    return np.stack([a[0].numpy() for a in model(tokens, output_attentions=True).attentions])


def scores(model, sequences):
    """`[sequence, head, score]`, with heads in table order."""
    rows = []
    for tokens in sequences:
        tokens = [int(token) for token in tokens]
        pattern = patterns(model, tokens).astype(float)
        rows.append(np.stack([sequence_score(name, tokens, pattern).ravel() for name in SCORES], 1))
    return np.array(rows)


def assert_scores(table, expected, tolerance=1e-5):
    expected = expected[SCORES].to_numpy() if hasattr(expected, "columns") else expected.mean(0)
    np.testing.assert_allclose(table[SCORES].to_numpy(), expected, atol=tolerance, rtol=0)


@torch.no_grad()
def loss(model, tokens):
    return torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:]).item()


def repeat_losses(logits, tokens):
    """Each sequence's mean loss over the queries that have an induction target."""
    losses = -logits.log_softmax(-1)[:, :-1].gather(2, tokens[:, 1:, None])[..., 0]
    return np.array(
        [
            np.mean([loss[i] for i in range(len(loss)) if row[i] in row[:i]])
            for row, loss in zip(tokens.tolist(), losses.tolist(), strict=True)
        ]
    )


class Dense:
    """A toy's folded weights as whole float64 matrices, folded by matrix products."""

    def __init__(self, model):
        self.cfg, self.state = model.cfg, {k: v.double() for k, v in model.state_dict().items()}
        d, v = self.cfg.d_model, self.cfg.d_vocab
        self.centre = torch.eye(d).double() - 1 / d
        self.layer_norm = (self.cfg.normalization_type or "").startswith("LN")
        final_centres = self.layer_norm and not self.cfg.final_rms
        self.write = self.centre if final_centres else torch.eye(d).double()
        self.E = self.state["embed.W_E"] @ self.write
        self.U = self.read("ln_final", final_centres) @ self.state["unembed.W_U"]
        self.U = self.U @ (torch.eye(v).double() - 1 / v)

    def read(self, norm, centres):
        gain = torch.diag(self.state.get(f"{norm}.w", torch.ones(self.cfg.d_model).double()))
        return self.centre @ gain if centres else gain

    def W(self, kind, layer, head):
        raw = self.state[f"blocks.{layer}.attn.W_{kind}"][head]
        if kind == "O":
            return raw @ self.write
        return self.read(f"blocks.{layer}.ln1", self.layer_norm) @ raw

    def QK(self, layer, head, offset=0):
        turn, half = torch.eye(self.cfg.d_head).double(), self.cfg.d_head // 2
        if self.cfg.positional_embedding_type == "rotary":
            for i in range(half):
                angle = offset / 10000 ** (i / half)
                turn[i, i] = turn[i + half, i + half] = np.cos(angle)
                turn[i, i + half], turn[i + half, i] = np.sin(angle), -np.sin(angle)
        return self.W("Q", layer, head) @ turn @ self.W("K", layer, head).T

    def OV(self, layer, head):
        return self.W("V", layer, head) @ self.W("O", layer, head)


def positivity(matrix):
    eigenvalues = np.linalg.eigvals(matrix.numpy())
    return eigenvalues.sum().real / np.abs(eigenvalues).sum()


def composition(a, b):
    return float((a @ b).norm() / (a.norm() * b.norm()))

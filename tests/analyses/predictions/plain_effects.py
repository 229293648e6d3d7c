"""What an explanation should say, from plain torch hooks and from a dense calculation."""

import re

import pytest
import torch
import torch.nn.functional as F

LAST_PROJECTIONS = {
    "H": r"(attn|attention)\.(c_proj|dense|o_proj|out_proj)$",
    "N": r"(mlp\.c_proj|dense_4h_to_h|down_proj|fc2|fc_out|w2)$",
}
WHOLE = {"MLP": r"\d\.(mlp|block_sparse_moe)$", "MIX": r"\d\.(conv|linear_attn)$"}


def value_of(logits, why):
    token, against = why.attrs["token_id"], why.attrs["against_id"]
    return float(logits[token] - (logits.mean() if against is None else logits[against]))


def assert_sums(why):
    attrs = why.tokens.attrs
    total = why.tokens["flow"].sum() + attrs["bias"] + attrs["untraced"] + attrs["logit_cap"]
    assert total == pytest.approx(why.value, abs=1e-3)
    flows = why.edges[why.edges["kind"].isin(["value", "input"])]
    incoming = dict(flows.groupby(["target", "target_position"])["weight"].sum().items())
    into_logits = incoming.pop(("logits", len(why.tokens) - 1))
    assert into_logits == pytest.approx(why.value - attrs["logit_cap"], abs=1e-3)
    traced = why.nodes[~why.nodes["label"].isin(["embed", *attrs["leaves"]])]
    expected = {(node.label, node.position): node.flow for node in traced.itertuples()}
    assert incoming == pytest.approx(expected, abs=1e-3)


class PlainHooks:
    """Sets nodes of a transformers model to their means, finding its modules by their names."""

    def __init__(self, model, reference):
        self.model, self.reference, self.means = model, reference, {}

    def logits(self, ids, nodes=()):
        handles = [self._set_to_mean(label, position) for label, position in nodes]
        with torch.no_grad():
            logits = self.model(ids[None], use_cache=False).logits[0, -1]
        for handle in handles:
            handle.remove()
        return logits

    def _set_to_mean(self, label, position):
        hook, columns = self._find(label)
        key = re.sub(r"(?<=[HN])\d+", "", label), position == 0
        if key not in self.means:
            ids = self.reference[:, 1:].reshape(-1, 1) if position == 0 else self.reference
            seen = []
            handle = hook(lambda x: seen.append(x.reshape(*ids.shape, -1).clone()) or x)
            with torch.no_grad():
                self.model(ids, use_cache=False)
            handle.remove()
            self.means[key] = seen[0][:, min(position, 1) :].mean((0, 1))

        def edit(x):
            rows = x.reshape(-1, x.shape[-1]).clone()
            rows[position, columns] = self.means[key][columns]
            return rows.view(x.shape)

        return hook(edit)

    def _find(self, label):
        modules = dict(self.model.named_modules())
        if label == "embed":  # BLOOM norms its embedding before the first layer.
            module = modules.get("transformer.word_embeddings_layernorm")
            return _on_output(module or self.model.get_input_embeddings()), slice(None)
        whole, layer, kind, unit = re.fullmatch(r"(MLP|MIX|L)(\d+)([HN]?)(\d*)", label).groups()
        pattern = LAST_PROJECTIONS[kind] if kind else WHOLE[whole]
        (module,) = (m for n, m in modules.items() if f".{layer}." in n and re.search(pattern, n))
        if not kind:
            return _on_output(module), slice(None)
        width = 1 if kind == "N" else getattr(self.model.config, "head_dim", None) or 8

        def on_input(change):
            return module.register_forward_pre_hook(lambda _, args: (change(args[0]), *args[1:]))

        return on_input, slice(int(unit) * width, (int(unit) + 1) * width)


def _on_output(module):
    def register(change):
        def hook(_, args, y):
            return (change(y[0]), *y[1:]) if isinstance(y, tuple) else change(y)

        return module.register_forward_hook(hook)

    return register


class DenseFrozenRun:
    """`own_modules.GPT` written out with its patterns, scales and gates detached."""

    def __init__(self, model, ids, reference):
        def mean(rows, start):
            runs = [self._run(model, row)[0] for row in rows]
            return {n: torch.stack([run[n][start:] for run in runs]).mean((0, 1)) for n in runs[0]}

        first, rest = mean(reference[:, 1:].reshape(-1, 1), 0), mean(reference, 1)
        self.activations, self.streams, self.scores, self.logits = self._run(model, ids)
        self.deviations = {
            name: torch.cat([x[:1] - first[name], x[1:] - rest[name]]).detach()
            for name, x in self.activations.items()
        }
        self.model = model

    def flows(self, value):
        """By `embed`, `L0H` or `L0N`: `[pos, unit]`, and the gradients themselves."""
        found = torch.autograd.grad(value, list(self.activations.values()), retain_graph=True)
        gradients = dict(zip(self.activations, found, strict=True))
        return {n: (g * self.deviations[n]).sum(2) for n, g in gradients.items()}, gradients

    def write(self, label, position):
        name, unit = split(label)
        alone = torch.zeros_like(self.deviations[name][position])
        alone[unit] = self.deviations[name][position, unit]
        if name == "embed":
            return alone[0]
        block = self.model.blocks[int(name[1])]
        return (block.attn.out_proj if name[2] == "H" else block.mlp[-1]).weight @ alone.flatten()

    def _run(self, model, ids):
        def norm(module, x):
            scale = (x.var(1, correction=0, keepdim=True) + module.eps).sqrt().detach()
            return (x - x.mean(1, keepdim=True)) / scale * module.weight + module.bias

        kept = {"embed": model.embed.tokens(ids)[:, None].requires_grad_()}
        x, streams, scores = kept["embed"][:, 0] + model.embed.positions.weight[: len(ids)], {}, {}
        future = torch.ones(len(ids), len(ids)).triu(1).bool()
        for i, block in enumerate(model.blocks):
            streams[f"L{i}H"] = [x + 0, x + 0, x + 0]  # What the queries, keys and values read.
            q, k, v = (
                block.attn.project(norm(block.norm1, own))[part].unflatten(1, (3, -1))
                for part, own in enumerate(streams[f"L{i}H"])
            )
            scores[f"L{i}H"] = torch.einsum("qhd,khd->hqk", q, k) / 8**0.5
            pattern = scores[f"L{i}H"].masked_fill(future, -torch.inf).softmax(2).detach()
            kept[f"L{i}H"] = torch.einsum("hqk,khd->qhd", pattern, v)
            x = x + block.attn.out_proj(kept[f"L{i}H"].flatten(1))
            streams[f"L{i}N"] = [x + 0]
            h = block.mlp[0](norm(block.norm2, streams[f"L{i}N"][0]))
            if isinstance(block.mlp[1], Gated):
                gate, up = h.chunk(2, 1)
                gate = gate * gate.sigmoid().detach()
                neurons = (gate * up.detach() + gate.detach() * up) / 2
            else:
                neurons = h * (F.gelu(h) / h).detach()
            kept[f"L{i}N"] = neurons[..., None]
            x = x + block.mlp[2](kept[f"L{i}N"][..., 0])
        streams["logits"] = [x + 0]
        return kept, streams, scores, model.head(norm(model.norm, streams["logits"][0]))[-1]


class Gated(torch.nn.Module):
    def forward(self, h):
        gate, up = h.chunk(2, -1)
        return F.silu(gate) * up


def split(label):
    """`L0H2` as `("L0H", 2)`."""
    return (label, 0) if label in ("embed", "logits") else (label[:3], int(label[3:]))

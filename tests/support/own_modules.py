"""Transformers as people write them for themselves, all with the same sizes."""

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH, HEADS, CONTEXT = 30, 24, 3, 32
D_HEAD = WIDTH // HEADS


def future(n):
    return torch.ones(n, n, dtype=torch.bool).triu(1)


def softmax(scores):
    return (scores / D_HEAD**0.5).masked_fill(future(scores.shape[-1]), -torch.inf).softmax(-1)


class Joint(nn.Module):
    """One projection for queries, keys and values, as in nanoGPT."""

    def __init__(self, style):
        super().__init__()
        self.style, self.drop = style, nn.Dropout(0.1)
        self.qkv, self.out_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = (part.unflatten(2, (HEADS, -1)) for part in self.qkv(x).split(WIDTH, dim=2))
        if self.style == "einsum":
            pattern = softmax(torch.einsum("bqhd,bkhd->bhqk", q, k))
            return self.out_proj(torch.einsum("bhqk,bkhd->bqhd", pattern, v).flatten(2))
        if self.style == "ellipsis":
            pattern = softmax(torch.einsum("...qhd,...khd->...hqk", q, k))
            return self.out_proj(torch.einsum("...hqk,...khd->...qhd", pattern, v).flatten(2))
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        if self.style == "fused":
            z = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            z = self.drop(softmax(q @ k.transpose(-2, -1))) @ v
        return self.out_proj(z.transpose(1, 2).contiguous().view(x.shape))

    def project(self, x):
        return self.qkv(x).split(WIDTH, dim=-1)


class OneHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, D_HEAD, bias=False) for _ in "qkv")

    def forward(self, x):
        return softmax(self.query(x) @ self.key(x).transpose(-2, -1)) @ self.value(x)


class Separate(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(OneHead() for _ in range(HEADS))
        self.out_proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.out_proj(torch.cat([head(x) for head in self.heads], dim=-1))

    def project(self, x):
        names = ("query", "key", "value")
        return [torch.cat([getattr(h, name)(x) for h in self.heads], dim=-1) for name in names]


class Torchs(nn.Module):
    def __init__(self, batch_first, need_weights):
        super().__init__()
        self.inner = nn.MultiheadAttention(WIDTH, HEADS, batch_first=batch_first)
        self.need_weights = need_weights

    def forward(self, x):
        mask, flip = future(x.shape[1]), 0 if self.inner.batch_first else 1
        x = x.transpose(0, flip)
        y, _ = self.inner(x, x, x, attn_mask=mask, need_weights=self.need_weights)
        return y.transpose(0, flip)


ATTENTIONS = {
    **{style: lambda s=style: Joint(s) for style in ("fused", "by hand", "einsum", "ellipsis")},
    "a module a head": Separate,
    "MultiheadAttention": lambda: Torchs(True, False),
    "MultiheadAttention, positions first": lambda: Torchs(False, True),
}


class Block(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(WIDTH), attention(), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 40), nn.GELU(), nn.Linear(40, WIDTH))

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Embed(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(CONTEXT, WIDTH)

    def forward(self, ids):
        return self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))


class GPT(nn.Module):
    def __init__(self, attention=ATTENTIONS["fused"]):
        super().__init__()
        self.embed, self.norm, self.head = Embed(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB)
        self.blocks = nn.ModuleList(Block(attention) for _ in range(2))

    def stream(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.norm(x)

    def forward(self, ids):
        return self.head(self.stream(ids))


class Nano(GPT):
    """Tied weights, a `(logits, loss)` result, and without targets only the last position."""

    def __init__(self, attention=ATTENTIONS["fused"]):
        super().__init__(attention)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.embed.tokens.weight

    def forward(self, ids, targets=None):
        if targets is None:
            return self.head(self.stream(ids)[:, [-1], :]), None
        logits = self.head(self.stream(ids))
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Unlisted(GPT):
    def __init__(self):
        super().__init__()
        self.first, self.second = self._modules.pop("blocks")

    blocks = property(lambda self: [self.first, self.second])


class Chain(nn.Sequential):
    def __init__(self):
        parts = GPT()
        super().__init__(parts.embed, *parts.blocks, parts.norm, parts.head)

    embed, norm, head = (property(lambda self, i=i: self[i]) for i in (0, 3, 4))
    blocks = property(lambda self: [self[1], self[2]])


class Encoder(GPT):
    def __init__(self, norm_first=True, batch_first=True):
        super().__init__()
        del self._modules["blocks"]
        options = {"norm_first": norm_first, "batch_first": batch_first}
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 40, **options)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.turn = lambda x: x if batch_first else x.transpose(0, 1)

    blocks = property(lambda self: self.encoder.layers)

    def stream(self, ids):
        x = self.encoder(self.turn(self.embed(ids)), mask=future(ids.shape[1]))
        return self.norm(self.turn(x))


MODELS = {
    **{name: lambda a=attention: GPT(a) for name, attention in ATTENTIONS.items()},
    "nanoGPT": Nano,
    "nanoGPT by hand": lambda: Nano(ATTENTIONS["by hand"]),
    "unlisted": Unlisted,
    "Sequential": Chain,
    "TransformerEncoder": Encoder,
    "TransformerEncoder, as torch has it": lambda: Encoder(False, False),
}


def build(make):
    model, generator = make(), torch.Generator().manual_seed(0)
    for name, weight in model.requires_grad_(False).named_parameters():
        gain = weight.ndim == 1 and name.endswith("weight")
        weight.copy_(0.3 * torch.randn(weight.shape, generator=generator) + gain)
    return model.eval()


def direct(model, ids, zero=None):
    """One prompt's logits, patterns `[layer, head, q, k]`, and each head's share of the logits."""
    x, patterns, writes = model.embed(ids[None])[0], [], []
    for layer, block in enumerate(model.blocks):
        ours, before = isinstance(block, Block), getattr(block, "norm_first", True)
        attn = getattr(block.attn, "inner", block.attn) if ours else block.self_attn
        read = block.norm1(x) if before else x
        if isinstance(attn, nn.MultiheadAttention):
            parts = F.linear(read, attn.in_proj_weight, attn.in_proj_bias).chunk(3, dim=-1)
        else:
            parts = attn.project(read)
        q, k, v = (part.view(-1, HEADS, D_HEAD).transpose(0, 1) for part in parts)
        patterns.append(softmax(q @ k.mT))
        z = patterns[-1] @ v
        if zero is not None and zero[0] == layer:
            z[zero[1]] = 0
        writes.append(z @ attn.out_proj.weight.T.view(HEADS, D_HEAD, WIDTH))
        x = x + writes[-1].sum(0) + attn.out_proj.bias
        mlp = block.mlp if ours else nn.Sequential(block.linear1, nn.ReLU(), block.linear2)
        x = x + mlp(block.norm2(x)) if before else block.norm2((y := block.norm1(x)) + mlp(y))
    writes, scale = torch.stack(writes), (x.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
    shares = (
        (writes - writes.mean(3, keepdim=True)) / scale * model.norm.weight @ model.head.weight.T
    )
    return model.head(model.norm(x)), torch.stack(patterns), shares

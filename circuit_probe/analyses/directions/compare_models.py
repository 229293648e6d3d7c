"""`cp.compare_models`: on which tokens two models differ, and which of their parts carry that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.results import Result, counted, listing, two_places
from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.options import RunOptions
from circuit_probe.engine.places.places import Located, locate
from circuit_probe.engine.runs.edited_runs import BaseRun
from circuit_probe.engine.runs.edits import SiteEdit
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Recording
from circuit_probe.errors import InputError, UnsupportedModelError, check_choice
from circuit_probe.inputs.prompts.batches import Batch, Prompts
from circuit_probe.labels import Place
from circuit_probe.progress import Bar
from circuit_probe.tables import make_table

_SITES = ("mlp", "attention", "head", "residual", None)
_ROUNDING = 1e-6
"""A mean KL divergence under this is no difference, of which a part could carry a share."""
_LACKING = 0.01
"""The most probability that tokens of only one model may have. Above it there is no divergence."""
_NAMED = 3
"""How many tokens and parts the account names."""

Context = Callable[[], AbstractContextManager[object]]


@dataclass(repr=False, eq=False)
class ModelComparison(Result):
    """Where two models differ, as `cp.compare_models` found. Print it for the finding in words.

    Attributes:
        tokens: A row for each token. `kl` is KL(second ‖ first) of the predictions made there, and
            `first_choice` and `second_choice` are the likeliest next tokens. The means are over the
            rows that are `counted`: in a chat, those that predict the assistant's tokens.
        parts: A row for each place. `difference` is the distance between the models' activations
            there, as a share of their size. `effect` is the share of the mean KL that goes when the
            first model takes that activation from the second.
        why_no_parts: Why `parts` has no rows, if it has none.

    Example:
        >>> comparison = cp.compare_models("toy-1l", "toy-2l", "one two one two")
        >>> comparison.sentences()[-1]
        'The models have different shapes, so their parts cannot be compared.'
        >>> comparison.write_to("comparison.json")
    """

    kind: ClassVar[str] = "comparison"
    columns: ClassVar[Mapping[str, Sequence[str]]] = {
        "tokens": ("prompt_index", "position", "token", "role", "kl", "counted"),
        "parts": ("label", "layer", "difference", "effect"),
    }

    tokens: pd.DataFrame
    parts: pd.DataFrame
    why_no_parts: str = ""

    def sentences(self) -> list[str]:
        """Tell the finding, as printing does.

        Returns:
            The mean difference, the tokens where it is largest, and the parts that carry it.
        """
        rows = self.tokens[self.tokens["counted"]]
        differs = (rows["first_choice_id"] != rows["second_choice_id"]).mean()
        sentences = [
            f"{self.attrs['second_model']} differs from {self.attrs['model']} by a mean KL "
            f"divergence of {rows['kl'].mean():.3g}, on {counted(len(rows), 'prediction')}. Their "
            f"first choices differ on {differs:.0%} of those."
        ]
        if lacking := self.tokens["kl"].isna().sum():
            sentences.append(
                f"That leaves out {counted(lacking, 'prediction')} in which the second gives over "
                f"{_LACKING:.0%} to tokens that the first lacks."
            )
        for row in rows[rows["kl"] > _ROUNDING].nlargest(_NAMED, "kl").itertuples():
            sentences.append(
                f"In prompt {row.prompt_index}, after {row.token!r} at position {row.position}, it "
                f"is {row.kl:.3g}: the first chooses {row.first_choice!r}, and the second "
                f"{row.second_choice!r}."
            )
        if self.why_no_parts:
            return [*sentences, self.why_no_parts]
        strongest = self.parts.query("effect >= 0.01").nlargest(_NAMED, "effect")
        named = [f"{row.label} ({two_places(row.effect)})" for row in strongest.itertuples()]
        which = f"is largest for {listing(named)}" if named else "is under 0.01 for every part"
        sentences.append(f"The share that goes when one part is taken from the second {which}.")
        if self.attrs["settings"]["site"] == "head":
            sentences.append(
                'A change to the output projection is in no head: see site="attention".'
            )
        return sentences


@analysis
def compare_models(
    first: Model,
    second: Model,
    prompts: PromptsLike,
    *,
    site: Literal["mlp", "attention", "head", "residual"] | None = "mlp",
    **options: Unpack[RunOptions],
) -> ModelComparison:
    """Find on which tokens two models differ, and which of their parts carry the difference.

    Args:
        first, second: Live models, or names or paths to load, such as a base and its tuned model.
            A PEFT model and the base that it wraps are compared with the adapter on and off.
        prompts: Text, ids or chats. They are encoded once, by the second model unless only the
            first has a chat template, so both read the same ids.
        site: The parts to compare: each MLP, attention or head, or each layer's stream. Each costs
            a run. A head ends before the output projection. `None` compares only the tokens.
        **options: The shared ones.

    Returns:
        A `ModelComparison`, with the tables `tokens` and `parts`.

    Example:
        >>> tuned = cp.load("toy-2l")
        >>> tuned.blocks[1].attn.W_O.data[2] *= 2
        >>> parts = cp.compare_models("toy-2l", tuned, "one two one two", site="attention").parts
        >>> parts.set_index("label")["effect"].round(2).abs().to_dict()
        {'ATTN0': 0.0, 'ATTN1': 1.0}
    """
    check_choice("site", site, _SITES)
    one, other = open_session(first, **options), open_session(second, **options)
    as_first, as_second = _adapter_switches(first, second, one, other)
    read = _read_once(one, other, prompts)
    places, why_no_parts = _shared_places(one, other, site)
    sites, tables = {place.site for place in places}, []
    sums = torch.zeros(2, len(places), dtype=torch.float64)  # Of differences, and of patched KL.
    with Bar("Comparing", len(read) * (1 + len(places))) as bar:
        for indices in one.plan(read, unpadded=other.padding_matters()):
            batch, ours, theirs = read.batch(indices, one.device), Recording(), Recording()
            mask, memory = batch.mask.cpu(), one.memory(tokens=True) if places else None
            with as_second():
                tokens = batch.tokens.to(other.device)
                wanted = other.run(tokens, theirs.hooks(sites), logits_at=mask.to(other.device))
            with as_first():
                hooks = ours.hooks(sites)
                logits = one.run(batch.tokens, hooks, logits_at=batch.mask, remember=memory)
                tables.append(_token_rows(batch, logits, wanted))
                del logits
                bar.advance(len(indices))
                if memory and (counts := torch.tensor(tables[-1]["counted"].tolist())).any():
                    base = BaseRun(one, memory, mask, mask.masked_scatter(mask, counts))
                    wanted = wanted[counts.to(wanted.device)]
                    sums += _part_sums(base, batch, places, ours, theirs, wanted, bar)
            del wanted

    tokens = _token_table(pd.concat(tables), read, one, other)
    kl = tokens.loc[tokens["counted"], "kl"]
    if kl.empty:
        raise InputError(
            f"No prediction can be compared: {other.name} favours tokens that {one.name} lacks, or "
            "no reply has a token. Swap the models, or give other prompts."
        )
    if places and kl.mean() < _ROUNDING:
        places, why_no_parts = [], "They predict the same, so no part carries a difference."
    parts = {
        "label": [each.place.label for each in places],
        "layer": np.array([each.site.layer for each in places], int),
        "difference": sums[0, : len(places)] / len(kl),
        "effect": 1 - sums[1, : len(places)] / kl.sum(),
    }
    attrs = one.attrs(read.settings | {"site": site})
    attrs |= {
        f"second_{name}": value
        for name, value in other.attrs({}).items()
        if name not in ("settings", "seed", "dtype", "versions")
    }
    for name, switch in (("model", as_first), ("second_model", as_second)):
        attrs[name] += "" if switch is nullcontext else " with its adapter off"
    return ModelComparison(make_table(tokens, attrs), make_table(parts, attrs), why_no_parts)


def kl_divergence(
    wanted: Float[Tensor, "token vocab"], logits: Float[Tensor, "token other_vocab"]
) -> Float[Tensor, "token"]:
    """KL(wanted ‖ logits) from their logits. NaN where `wanted` favours extra tokens."""
    if not all(each[:, 0].isfinite().all() for each in (wanted, logits)):
        raise InputError("A prediction is not finite. Compute in float32; check the weights.")
    n = min(wanted.shape[1], logits.shape[1])
    # A few rows at a time, so that the softmax stays in the processor's cache.
    rows, found = max(1, 2**18 // n) if logits.is_cpu else 1024, []
    for p, q in zip(wanted.split(rows), logits.split(rows), strict=True):
        p = p.to(q.device)
        lacking = (p[:, n:] - p.logsumexp(1, keepdim=True)).exp().sum(1) if p.shape[1] > n else 0
        p, q = p[:, :n].log_softmax(1), q.log_softmax(1)[:, :n]
        divergence = -q.sub_(p).mul_(p.exp_()).nan_to_num_(0, torch.inf, -torch.inf).sum(1)
        found.append(divergence.where(torch.as_tensor(lacking <= _LACKING), torch.nan))
    return torch.cat(found).cpu().double().clamp(min=0)


def _adapter_switches(first: Any, second: Any, one: Session, other: Session) -> list[Context]:
    """What each model's runs are made inside. PEFT puts its adapter into the base's own modules."""
    if one.adapter.network is not other.adapter.network:
        return [nullcontext, nullcontext]
    tuned = [model for model in (first, second) if hasattr(model, "disable_adapter")]
    merged = any(getattr(module, "merged", False) for module in one.adapter.modules)
    if len(tuned) != 1 or merged:
        raise InputError(
            "first and second share all their modules, so the model would be compared with itself. "
            "Load a separate copy; or pass a PEFT model, not merged, and its .get_base_model()."
        )
    return [nullcontext if x is tuned[0] else tuned[0].disable_adapter for x in (first, second)]


def _read_once(one: Session, other: Session, prompts: PromptsLike) -> Prompts:
    """Ids that mean the same to both models, and that fit in both."""
    tokenizers = [each.vocabulary.tokenizer for each in (one, other)]
    templates = [bool(getattr(each, "chat_template", None)) for each in tokenizers]
    by_first = templates == [True, False] or tokenizers[1] is None
    read = (one if by_first else other).own_prompts(prompts)
    used = {int(i) for ids in read.ids for i in np.unique(ids)}
    if None not in tokenizers:
        ours, theirs = ({i: token for token, i in x.get_vocab().items()} for x in tokenizers)
        # Tuning often renames spare special tokens, which matters only if a prompt has one.
        spare = {i for x in tokenizers for i in x.added_tokens_decoder} - used
        for i in sorted(((ours.keys() & theirs.keys()) | used) - spare):
            if ours.get(i) != theirs.get(i):
                raise InputError(
                    f"The tokenizers differ: the id {i} is {ours.get(i)!r} to {one.name}, and "
                    f"{theirs.get(i)!r} to {other.name}. Only models of one vocabulary compare."
                )
    elif one.d_vocab != other.d_vocab:
        raise InputError(
            f"The models have {one.d_vocab} and {other.d_vocab} tokens, and no tokenizers that "
            "could show that their ids mean the same. Pass tokenizer=."
        )
    for each in (one, other):
        each.require_logits()
        if max(used) >= each.d_vocab or max(map(len, read.ids)) > (each.n_ctx or np.inf):
            raise InputError(
                f"The prompts do not fit {each.name}, which has {each.d_vocab} tokens and a "
                f"context of {each.n_ctx}. Shorten them, or leave out the tokens that it lacks."
            )
    return read


def _shared_places(one: Session, other: Session, site: str | None) -> tuple[list[Located], str]:
    """The places of that site, or else why there are none to compare."""

    def places_of(session: Session) -> list[Located]:
        if site == "head":
            return locate(session, session.all_heads())
        layers = range(session.n_layers)
        return locate(
            session,
            [
                Place(str(site), x)
                for x in layers
                if site == "residual" or session.stream.find(str(site), x)
            ],
        )

    if site is None:
        return [], "No parts were compared."
    try:
        ours, theirs = places_of(one), places_of(other)
        streams = [locate(each, ["embed"]) for each in (one, other)]
    except UnsupportedModelError as refusal:
        return [], f"Their parts cannot be compared. {refusal}"
    if ours != theirs or streams[0] != streams[1] or one.n_layers != other.n_layers:
        return [], "The models have different shapes, so their parts cannot be compared."
    return ours, "" if ours else f"The models have no {site}. For other parts, choose site=."


def _counted(batch: Batch) -> Bool[Tensor, "batch pos"]:
    """Every token of a text. In a chat, those that predict the assistant's: if it has yet to
    speak, the last."""
    mask = batch.mask.cpu()
    if batch.roles is None:
        return mask
    predicts = F.pad(batch.counted().cpu()[:, 1:], (0, 1))
    speaks = torch.tensor(["assistant" in roles.names() for roles in batch.roles])
    return predicts.where(speaks[:, None], mask & ~F.pad(mask[:, 1:], (0, 1)))


def _token_rows(
    batch: Batch, logits: Float[Tensor, "token vocab"], wanted: Float[Tensor, "token other_vocab"]
) -> pd.DataFrame:
    mask, kl = batch.mask.cpu(), kl_divergence(wanted, logits)
    row, position = mask.nonzero().T
    columns = {
        "prompt_index": batch.prompt_index.cpu()[row],
        "position": position,
        "token_id": batch.tokens.cpu()[mask],
        "kl": kl,
        "counted": _counted(batch)[mask] & ~kl.isnan(),
        "first_choice_id": logits.max(1).indices,
        "second_choice_id": wanted.max(1).indices,
    }
    return make_table(columns, {})


def _token_table(rows: pd.DataFrame, read: Prompts, one: Session, other: Session) -> pd.DataFrame:
    """In the prompts' order, with each id's text and each token's role."""
    rows = rows.sort_values(["prompt_index", "position"])
    rows.insert(2, "token", other.vocabulary.strings(rows["token_id"]))
    rows.insert(3, "role", [role for each in read.roles or () for role in each.names()] or None)
    for name, session in (("first_choice", one), ("second_choice", other)):
        texts = session.vocabulary.strings(rows[f"{name}_id"])
        rows.insert(rows.columns.get_loc(f"{name}_id"), name, texts)
    return rows


def _part_sums(
    base: BaseRun,
    batch: Batch,
    places: Sequence[Located],
    ours: Recording,
    theirs: Recording,
    wanted: Float[Tensor, "counted vocab"],
    bar: Bar,
) -> Float[Tensor, "difference_or_kl place"]:
    """Over the counted tokens: each place's distance, and the KL with the second's activation."""
    sums = torch.zeros(2, len(places), dtype=torch.float64)
    for column, place in enumerate(places):
        x, y = (place.of(each[place.site]).cpu()[base.read_at].float() for each in (ours, theirs))
        size = (x.norm(dim=1) + y.norm(dim=1)) / 2
        sums[0, column] = ((x - y).norm(dim=1) / size).nan_to_num().sum()
        (run,) = base.edited([[SiteEdit(place.site, theirs[place.site], place.units)]])
        at = base.flat(base.read_at)
        logits = base.session.run(batch.tokens, run.hooks, logits_at=at, shortcut=run.shortcut)
        sums[1, column] = kl_divergence(wanted, logits).sum()
        bar.advance(len(batch.tokens))
    return sums

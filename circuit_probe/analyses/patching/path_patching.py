"""`cp.patch_paths`: a head's effect on some targets, along the paths through no other head.

1. Run the clean prompt with one head, the sender, corrupt, and every other head held clean.
2. Run it again with only the targets taken from that run. For the logits, step 1 is the result.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.patching.effect_shares import Shares
from circuit_probe.analyses.patching.nodes import Nodes
from circuit_probe.analyses.patching.pair_batch import PairBatch, pair_batches
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.analyses.patching.patch_sites import OnlyLike, patch_sites
from circuit_probe.analyses.patching.task_argument import TaskLike
from circuit_probe.engine.options import TaskOptions
from circuit_probe.engine.runs.edited_runs import EditedRun
from circuit_probe.engine.runs.edits import SiteEdit, as_hooks
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.head_weights import INPUTS
from circuit_probe.engine.runs.shortcuts import Shortcut, TokenIndex
from circuit_probe.engine.sites import Recording, Site
from circuit_probe.errors import InputError
from circuit_probe.inputs.prompts.positions import PositionsLike, read_positions
from circuit_probe.labels import PlacesLike, one_or_many
from circuit_probe.models.anatomy.parts import Sublayer
from circuit_probe.progress import Bar
from circuit_probe.tables import head_columns, make_table

Receivers = dict[Site, list[int] | None]
"""Each target's site, with its heads, or `None` for an MLP's or a mixer's input."""


@analysis
def patch_paths(
    model: Model,
    task: TaskLike,
    targets: PlacesLike,
    *,
    position: PositionsLike = None,
    only: OnlyLike | None = None,
    **options: Unpack[TaskOptions],
) -> pd.DataFrame:
    """Measure what each head gives to some later inputs, by paths through no other head.

    Args:
        model: A live model, or a name or path to load.
        task: A `cp.Task`, its file, or the name of a built-in one.
        targets: The inputs to patch together: `"logits"`, an MLP, a head's query, key or value
            such as `"L9H9.q"`, or a head for all three.
        position: Corrupt each head's output only here: an index, a name, a role or a `cp.Span`.
        only: The heads or layer numbers to try; or rows of an earlier table, or its file.
        **options: `prepend_bos`, `tokenizer`, `batch_size`, `dtype`.

    Returns:
        A row for each head that comes before a target: `layer`, `head`, `label`. `effect` is the
        share of the gap that is lost when the targets get that head's corrupt output, and
        `effect_sem` is its standard error.

    Example:
        >>> paths = cp.patch_paths("wired-2l", "induction", "L1H0.k")
        >>> paths.nlargest(1, "effect")["label"].item()
        'L0H0'
    """
    session = open_session(model, **options)
    paired, nodes = PairedTask(session, task), session.once(Nodes)
    chosen = sorted({target for name in one_or_many(targets) for target in nodes.inputs(name)})
    if not chosen:
        raise InputError('targets is empty. Name at least one, such as "logits".')
    sites = [
        s.site for s in nodes.stages if s.attends and nodes.edges[chosen, s.sources.start].any()
    ]
    senders = {each.site.layer: each.units or [] for each in patch_sites(session, "head", only)}
    names = [nodes.targets[target] for target in chosen]
    late = sorted(set(senders) - {site.layer for site in sites})
    if not sites or (only is not None and late):
        which = f"The heads of layer {late[0]} do not come" if sites else "No head comes"
        raise InputError(f"{which} before {', '.join(names)}, so there is no path to patch.")
    heads = [(layer, head) for layer in senders if layer not in late for head in senders[layer]]
    paired.refuse_above_limit(2 * len(heads), "Use cp.score_edges, or name fewer heads with only=.")
    read = read_positions(position, paired.ids.positions)
    at = None if read is None else paired.tokens_at(read)

    receivers, shares = _receivers(nodes, chosen), Shares(paired.groups)
    with Bar("Patching paths", len(paired) * len(heads)) as bar:
        for batch in pair_batches(paired, sites, skip_start=True):
            span, found = batch.live if at is None else batch.live & batch.at(at), []
            for index, site in enumerate(sites):
                variants = [
                    [SiteEdit(site, batch.corrupt.at[site], [head], span)]
                    for head in senders.get(site.layer, [])
                ]
                for sent in batch.edited(variants):
                    found.append(_send(batch, sent, sites[index + 1 :], receivers))
                    bar.advance(sent.copies * len(batch))
            falls = batch.clean.metric - batch.metric.finite(torch.cat(found))
            shares.add(falls, batch.gaps, batch.indices)
            del batch
    written: Any = read and read.plain()
    is_one = isinstance(written, list) and len(written) == 1
    settings = {"targets": names, "position": written[0] if is_one else written}
    return make_table(head_columns(heads) | shares.columns(), paired.attrs(**settings))


def _receivers(nodes: Nodes, targets: list[int]) -> Receivers:
    """Empty if the logits are a target, since they take the first run whole."""
    found: Receivers = {}
    for target in [] if nodes.owner[targets[-1]] < 0 else targets:
        stage = nodes.stage_of(nodes.owner[target])
        if stage.attends:
            kind, head = divmod(target - stage.targets.start, stage.n_nodes)
            site = Site(INPUTS[kind], stage.sublayer.layer)
            found[site] = [*(found.get(site) or []), head]
        else:
            found[Site(f"{stage.sublayer.kind}_input", stage.sublayer.layer)] = None
    return found


def _send(
    batch: PairBatch, sent: EditedRun, later_heads: list[Site], receivers: Receivers
) -> Float[Tensor, "sender pair"]:
    """The metric when some corrupt senders, one to a copy of the batch, reach only the targets."""
    clean, layer, copies = batch.clean, sent.shortcut.start, sent.copies
    held = [(site, lambda _, z=clean.at[site]: torch.cat([z] * copies)) for site in later_heads]
    # A target below the senders has its clean value, whatever they write.
    reached = {site: heads for site, heads in receivers.items() if site.layer >= layer}
    reading = {site.layer for site, heads in reached.items() if heads is not None}

    def fresh(sublayer: Sublayer, projections: bool) -> TokenIndex | None:
        """A head that is held need not be computed, apart from a target's projections."""
        tokens = sent.shortcut.fresh and sent.shortcut.fresh(sublayer, projections)
        if tokens is not None and sublayer.kind == "attention" and sublayer.layer > layer:
            return tokens if projections and sublayer.layer in reading else tokens[:0]
        return tokens

    hooks, shortcut = [*sent.hooks, *held], replace(sent.shortcut, fresh=fresh)
    if receivers:
        received = Recording()
        hooks += received.hooks(reached)
        batch.session.run(clean.tokens.repeat(copies, 1), hooks, shortcut=shortcut)
        hooks = as_hooks(SiteEdit(site, received[site], heads) for site, heads in reached.items())
        start = min(site.layer for site in reached)
        shortcut = Shortcut(clean.memory, start, batch.fresh(sent.changed), copies)
    return batch.measure(clean.tokens, hooks, copies=copies, shortcut=shortcut)

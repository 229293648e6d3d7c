"""`cp.patch_paths`: a head's effect on some targets, along the paths through no other head."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.anatomy.parts import Sublayer
from circuit_probe.errors import InputError
from circuit_probe.patching.effect_shares import Shares
from circuit_probe.patching.nodes import Flags, Nodes, Stage, listed
from circuit_probe.patching.pair_batch import CpuMask, PairBatch
from circuit_probe.patching.paired_task import PairedTask
from circuit_probe.patching.patch_sites import patch_sites
from circuit_probe.progress import Bar
from circuit_probe.runtime.entry import Model, analysis, open_session
from circuit_probe.runtime.head_weights import INPUTS
from circuit_probe.runtime.options import TaskOptions
from circuit_probe.runtime.shortcuts import Shortcut, TokenIndex
from circuit_probe.runtime.sites import Recording, Site
from circuit_probe.tables import head_columns, make_table


@analysis
def patch_paths(
    model: Model,
    task: Any,
    targets: Any,
    *,
    position: Any = None,
    only: Any = None,
    **options: Unpack[TaskOptions],
) -> pd.DataFrame:
    """Noise each earlier head's effect on `targets`, such as `"logits"` or `["L9H9.q", "MLP8"]`.

    `position` corrupts the head's output only there. `only` names the heads to try.
    """
    session = open_session(model, **options)
    paired, nodes = PairedTask(session, task), session.once(Nodes)
    chosen = sorted({target for name in listed(targets) for target in nodes.inputs(name)})
    if not chosen:
        raise InputError('targets is empty. Name at least one, such as "logits".')
    readable: Flags = nodes.edges[chosen].any(0)
    stages = [stage for stage in nodes.stages if stage.attends and readable[stage.sources.start]]
    senders = {place.site.layer: place.units or [] for place in patch_sites(session, "head", only)}
    names = [nodes.targets[target] for target in chosen]
    late = sorted(set(senders) - {stage.sublayer.layer for stage in stages})
    if not stages or (only is not None and late):
        which = f"The heads of layer {late[0]} do not come" if stages else "No head comes"
        raise InputError(f"{which} before {', '.join(names)}, so there is no path to patch.")
    heads = [(layer, head) for layer in senders if layer not in late for head in senders[layer]]
    paired.refuse_above_limit(2 * len(heads), "Use cp.score_edges, or name fewer heads with only=.")
    at = None if position is None else paired.position(position)

    receivers, shares = _receivers(nodes, chosen), Shares()
    with Bar("Patching paths", len(paired) * len(heads)) as bar:
        for batch in paired.batches([stage.site for stage in stages]):
            span, found = batch.live if at is None else batch.live & batch.at(at), []
            for index, stage in enumerate(stages):
                sending = senders.get(stage.sublayer.layer, [])
                for some in batch.stacks([int(batch.onwards(span).sum())] * len(sending)):
                    found.append(_send(batch, stages[index:], sending[some], span, receivers))
                    bar.advance(len(sending[some]) * len(batch))
            shares.add(batch.clean.metric - batch.metric.finite(torch.cat(found)), batch.gaps)
            del batch
    settings = {
        "targets": names,
        "position": position.item() if hasattr(position, "item") else position,
    }
    return make_table(head_columns(heads) | shares.columns(), paired.attrs(**settings))


def _receivers(nodes: Nodes, targets: list[int]) -> dict[Site, list[int] | None]:
    """Each target's site, with its heads. Empty for the logits, which take the first run whole."""
    found: dict[Site, Any] = {}
    for target in [] if nodes.owner[targets[-1]] < 0 else targets:
        stage = nodes.stage_of(nodes.owner[target])
        if stage.attends:
            kind, head = np.divmod(
                target - stage.targets.start, stage.sources.stop - stage.sources.start
            )
            found.setdefault(Site(INPUTS[kind], stage.sublayer.layer), []).append(int(head))
        else:
            found[Site(f"{stage.sublayer.kind}_input", stage.sublayer.layer)] = None
    return found


def _send(
    batch: PairBatch,
    stages: list[Stage],
    senders: list[int],
    span: CpuMask,
    receivers: dict[Site, list[int] | None],
) -> Float[Tensor, "sender pair"]:
    """The senders are heads of the first stage. The other stages' heads are held clean."""
    clean, first, copies = batch.clean, stages[0].site, len(senders)
    sending = torch.arange(batch.session.n_heads) == torch.tensor(senders)[:, None]
    where: Bool[Tensor, "copy batch pos head"] = span[..., None] & sending[:, None, None]
    mixed = batch.corrupt.at[first].where(
        where[..., None].to(clean.at[first].device), clean.at[first]
    )
    held = {stage.site: torch.cat([clean.at[stage.site]] * copies) for stage in stages[1:]}
    hooks = [(site, lambda _, z=z: z) for site, z in {first: mixed.flatten(0, 1), **held}.items()]
    changed = batch.onwards(span).expand(copies, -1, -1)
    usual, reached = (
        batch.fresh(changed, first),
        {s: h for s, h in receivers.items() if s.layer >= first.layer},
    )
    reading = {site.layer for site, heads in reached.items() if heads is not None}

    def fresh(sublayer: Sublayer, projections: bool) -> TokenIndex | None:
        tokens = usual(sublayer, projections)
        if sublayer.kind == "attention" and sublayer.layer > first.layer and tokens is not None:
            return tokens if projections and sublayer.layer in reading else tokens[:0]
        return tokens

    shortcut = Shortcut(clean.memory, first.layer, fresh, copies)
    if not receivers:
        return batch.measure(clean.tokens, hooks, copies=copies, shortcut=shortcut)
    # A target below the senders has its clean value, whatever they write.
    received = Recording()
    batch.session.run(
        clean.tokens.repeat(copies, 1), [*hooks, *received.hooks(reached)], shortcut=shortcut
    )
    hooks = [(site, partial(_receive, received[site], heads)) for site, heads in reached.items()]
    start = min(site.layer for site in reached)
    shortcut = Shortcut(clean.memory, start, batch.fresh(changed), copies)
    return batch.measure(clean.tokens, hooks, copies=copies, shortcut=shortcut)


def _receive(received: Tensor, heads: list[int] | None, x: Tensor) -> Tensor:
    if heads is None:
        return received
    x = x.clone()
    x[:, :, heads] = received[:, :, heads]
    return x

"""What an attention layer does between its projections and its softmax.

It may rotate queries and keys by their position, which is called a *turn* here, and it multiplies
their product by a scale. Both are measured by putting known vectors through the model. That also
shows when a score is not such a product, and so has no QK circuit.
"""

from __future__ import annotations

import math
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.engine.runs.head_weights import INPUTS, AttentionWiring
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Hooks, Recording, Site
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models.anatomy.refusals import unsupported
from circuit_probe.models.anatomy.trial_run import differ


class Geometry:
    """One layer's turns and `scale`. `rotary` says whether the turns depend on position."""

    def __init__(self, session: Session, wiring: AttentionWiring) -> None:
        self._session, self._wiring = session, wiring
        if session.adapter.length_matters:
            raise self._refusal("its rotary positions depend on the prompt's length")
        # In the trial run, `given` came out of the projections, and `met` went into the product.
        sample, wires = wiring.heads.sample, wiring.wires[:2]
        given = [wire.of(wiring.heads.projections[wire.projection].y) for wire in wires]
        met = [x.transpose(1, 2) for x in (sample.q, sample.k)]
        met[1] = met[1][:, :, :: met[1].shape[2] // given[1].shape[2]]
        basis = torch.eye(given[0].shape[-1]).to(given[0])
        self._turns, prescale = [basis[:, None]] * 2, 1.0
        if any(differ(a, b, 1e-6) for a, b in zip(given, met, strict=True)):
            if given[0].shape[-1] != given[1].shape[-1]:
                raise self._refusal("it normalises its queries and keys, or gates them")
            self._turns = turns = self._through(basis, given[0].shape[1])
            for x, turn, real in zip(given, turns, met, strict=True):
                if differ(torch.einsum("bphw,wpd->bphd", x, turn), real):
                    raise self._refusal("it normalises or clips its queries and keys")
            # Some models scale their queries first, which then shows in their turn.
            prescale = float(turns[0][:, 0].norm() / turns[1][:, 0].norm())
        self.rotary = differ(self._turns[0][:, -1], self._turns[0][:, 0], 1e-6)
        self.prescale, self.scale = prescale, prescale * self._softmax_scale()

    def turned(self, x: Float[Tensor, "... width"], kind: int, position: int) -> Tensor:
        """Queries (0) or keys (1) as they are at this position."""
        return x @ self.turns(kind, position, position + 1)[:, 0].to(x)

    def turns(self, kind: int, start: int, stop: int) -> Float[Tensor, "width pos d_head"]:
        """Their turn at each of these positions; or just one, if it is the same at all."""
        known = self._turns[kind]
        if not self.rotary:
            found = known[:, :1]
        elif stop <= known.shape[1]:
            found = known[:, start:stop]
        else:
            # A turn mixes coordinates only in pairs. So two vectors measure all of it: one with
            # the first coordinate of every pair, and one with the second.
            mixes = (known != 0).any(1)
            linked = mixes.float() @ mixes.float().T > 0
            second = linked.tril(-1).any(1).long()
            both = self._through(torch.stack([1 - second, second]).to(known), stop)
            found = both[kind][second, start:] * mixes[:, None]
        return found if kind else found / self.prescale

    def _through(self, vectors: Float[Tensor, "row width"], length: int) -> list[Tensor]:
        """Head 0's query and key at each position, when its projections give these vectors."""
        layer, kept = self._wiring.layer, Recording()

        def put(columns: Tensor, x: Tensor) -> Tensor:
            x = x.clone()
            x[..., columns] = vectors[:, None, None].to(x)
            return x

        wires, sites = self._wiring.wires[:2], [Site(kind, layer) for kind in INPUTS[:2]]
        hooks = [(Site("projection", layer, w.projection), partial(put, w.columns)) for w in wires]
        self._run(len(vectors), length, [*hooks, *kept.hooks(sites)])
        return [kept[site][:, :, 0] for site in sites]

    def _softmax_scale(self) -> float:
        """Set a query's product with one key to 0, 1 and 60, and read the scores off the pattern.

        A soft cap shows as a smaller slope at 60 than at 1.
        """
        products, layer, kept = (0.0, 1.0, 60.0), self._wiring.layer, Recording()

        def queries(q: Tensor) -> Tensor:
            q = torch.zeros_like(q)
            q[..., 0] = q.new_tensor(products)[:, None, None]
            return q

        def keys(k: Tensor) -> Tensor:
            k = torch.zeros_like(k)
            k[:, 0, :, 0] = 1
            return k

        view = Site("view", layer)
        hooks = [(Site("query", layer), queries), (Site("key", layer), keys), *kept.hooks([view])]
        self._run(len(products), 2, hooks)
        row = kept[view].pattern()[:, 0, 1].cpu().double().log()
        rest, small, large = (row[:, 0] - row[:, 1]).tolist()
        small, large = small - rest, (large - rest) / products[2]
        if not math.isfinite(large):
            return small
        if not abs(large - small) <= 1e-4 * abs(small) + 1e-6:
            raise self._refusal("its attention scores have a soft cap")
        return large

    def _run(self, rows: int, length: int, hooks: Hooks) -> None:
        session = self._session
        tokens = session.trial.tokens[:1, :1].expand(rows, length)
        session.run_bare(tokens, hooks, shortcut=session.only(self._wiring.layer))

    def _refusal(self, cause: str) -> UnsupportedModelError:
        return unsupported(
            f"{self._session.name} has no QK circuit that can be read from its weights: {cause}, "
            "so the score is not bilinear"
        )

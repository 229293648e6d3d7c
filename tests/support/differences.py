"""A gradient through each site of a model, against a finite difference."""

import pytest
import torch

from circuit_probe.engine.options import Options
from circuit_probe.engine.runs.entry import in_session
from circuit_probe.engine.sites import Site
from circuit_probe.models.loading.live import take

TOKENS = torch.tensor([[1, 2, 3, 4, 2, 3], [5, 6, 1, 5, 6, 2]])
STEP = 1e-5


def _sites(session):
    sites = [Site("residual", layer) for layer in (0, session.n_layers)]
    sites += [Site(kind, 0) for kind in ("query", "key", "value", "pattern", "z", "head")]
    for kind in ("attention", "mlp", "mixer"):
        if each := next((s for s in session.stream.sublayers if s.kind == kind), None):
            kinds = [kind, "projection" if kind == "attention" else f"{kind}_input"]
            sites += [Site(name, each.layer) for name in kinds + ["neuron"] * bool(each.neurons)]
    return sites


def _check(session):
    def metric(hooks, **options):
        logits = session.run(TOKENS, hooks, logits_at=TOKENS > 0, **options)
        with torch.enable_grad():
            return logits.sin().sum()

    def push(x):
        return torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)

    sites = _sites(session)
    amounts = torch.zeros(len(sites), dtype=torch.float64, requires_grad=True)
    hooks = [(site, lambda x, i=i: x + amounts[i] * push(x)) for i, site in enumerate(sites)]
    (slopes,) = torch.autograd.grad(metric(hooks, gradients=True), amounts)
    for site, slope in zip(sites, slopes.tolist(), strict=True):
        up, down = (metric([(site, lambda x, h=h: x + h * push(x))]) for h in (STEP, -STEP))
        assert abs(slope) > 1e-4, site
        assert slope == pytest.approx(float(up - down) / (2 * STEP), rel=1e-5), site
    return {site.kind for site in sites}


def assert_gradients(model):
    """Returns the kinds of site that it has."""
    kinds = in_session(take(model), Options(dtype="float64"), _check)
    assert all(weight.grad is None for weight in model.parameters())
    return kinds

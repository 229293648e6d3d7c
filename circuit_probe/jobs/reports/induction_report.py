"""The report on a model's induction circuit."""

from __future__ import annotations

import numpy as np

from circuit_probe.analyses.attribution.token_losses import token_loss_table
from circuit_probe.analyses.induction.account import InductionCircuit
from circuit_probe.analyses.induction.discovery import find_induction_circuit
from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.places.ablation_values import ablator
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.inputs.prompts.batches import Ids, Prompts
from circuit_probe.jobs.reports import report_prompts as listing
from circuit_probe.jobs.reports.report_patterns import record, starts_that_fit
from circuit_probe.jobs.reports.report_weights import weights_section
from circuit_probe.views.pages.page_data import ScoredPrompt, Section
from circuit_probe.views.pages.pages import induction_page

_MOST_LOSSES = 3000  # Tokens whose loss is stored, at about 100 bytes each.
_FIRST_OF_EDGES = ("source_label", "label", "kind", "key_drop", "query_drop", "value_drop")
_FIRST_OF_HEADS = ("label", "role", "induction", "previous_token", "direct_logit", "loss_change")


def induction_report(session: Session, prompts: PromptsLike | None) -> str:
    given = listing.read(session, prompts)
    circuit = find_induction_circuit(session)
    sections = _circuit_sections(circuit)

    texts = listing.texts_that_fit(session, given.prompts)
    shown = starts_that_fit(given.prompts.ids[: len(texts)], len(circuit.heads))
    recordings = record(session, shown) if len(circuit.heads) else []
    scored: list[ScoredPrompt] = []
    if recordings:
        overall, scored = listing.score(session, given, texts, shown)
        if overall is not None:
            about = f"The head scores on your {len(given.prompts)} prompt(s)."
            sections.append(Section("prompt_scores", "Heads on your prompts", about, overall))
        sections += _token_losses(session, circuit, shown)
    notes = {"prompts": listing.coverage(given, len(texts), shown)}
    try:
        weights = weights_section(session, shown)
        notes["trigrams"] = weights.description
        # The first table starts open. With no circuit, what the weights say is the finding.
        sections.insert(len(sections) if len(circuit.edges) else 0, weights)
    except UnsupportedModelError as error:
        notes["trigrams"] = str(error)
    filled = [section for section in sections if len(section.table)]
    return induction_page(circuit, filled, scored, recordings, notes)


def _token_losses(session: Session, circuit: InductionCircuit, shown: list[Ids]) -> list[Section]:
    count = int((np.cumsum([len(ids) for ids in shown]) <= _MOST_LOSSES).sum())
    if not any(len(ids) > 1 for ids in shown[:count]):
        return []
    heads = circuit.heads.loc[circuit.heads["role"] == "induction", "label"].tolist()
    read = Prompts(shown[:count])
    table = token_loss_table(session, read, *ablator(session, heads or None, "mean", None, read))
    about = f"Nats in predicting next_token, on the part shown of the first {count} prompt(s)."
    if heads:
        about += " The ablation replaces all induction heads by their mean over those."
    return [Section("token_losses", "Loss by token", about, table)]


def _circuit_sections(circuit: InductionCircuit) -> list[Section]:
    edges = (
        "key_drop is the fall in induction score when only the keys come from a run without the "
        "source, and query_drop the same for the queries. value_drop is the share of its direct "
        "logit that the head loses through its values. kind is the input that the source feeds; "
        "only an edge into the keys is called verified."
    )
    losses = "Nats a token where induction can know the answer, with heads replaced by their mean."
    heads = "On repeated random tokens. loss_change was measured only for the heads tested."
    joint = "The same falls, with all previous-token heads ablated together."
    return [
        Section("edges", "Edges", edges, circuit.edges, _FIRST_OF_EDGES).within(),
        Section("losses", "Loss on repeats", losses, circuit.losses.dropna(subset="loss")),
        Section("joint", "Joint ablation", joint, circuit.joint),
        Section("heads", "Heads", heads, circuit.heads, _FIRST_OF_HEADS),
    ]

"""The result of a circuit search: plain tables, which tell their finding in words."""

from __future__ import annotations

import textwrap
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd

from circuit_probe.analyses.circuits.storage import write_circuit
from circuit_probe.errors import check_integer
from circuit_probe.inputs.files.atomic import PathLike
from circuit_probe.inputs.tasks.task import Task

Position = int | str
"""A name from the task, or else a token's index: from the end, where prompts differ in length."""

COLUMNS = {
    name: columns.split()
    for name, columns in {
        "edges": "source target effect effect_sem acts_at",
        "nodes": "label layer head effect position attends_to role effect_sem acts_at group "
        "model_effect model_effect_sem",
        "curve": "size faithfulness faithfulness_sem error kl",
        "checks": "condition faithfulness faithfulness_sem error kl n_pairs",
        "pairs": "prompt_index held_out clean corrupt circuit",
        "groups": "group name nodes position attends_to effect effect_sem model_effect "
        "model_effect_sem role sentence",
        "group_edges": "source target kind n_edges effect effect_sem position",
        "left_out": "label position attends_to model_effect model_effect_sem role",
        "scores": "source target score size",
    }.items()
}
"""Each table of a `Circuit`, and its columns."""

_LISTED = 8
"""The account names at most this many of the nodes that were left out."""
_WIDTH = 100


def _empty(name: str) -> pd.DataFrame:
    return pd.DataFrame(columns=COLUMNS[name])


@dataclass(repr=False, eq=False)
class Circuit:
    """What `cp.find_circuit` found. Print it for the finding in words.

    Every figure is measured on held-out pairs, and every effect is exact and a share of the gap.
    An `effect` is the fall in the circuit's metric when that part alone leaves the circuit. A
    `model_effect` is the fall in the whole model's when that part takes its corrupt output.

    Attributes:
        edges: `source`, `target`, `effect`, and the positions of the source that it `acts_at`.
        nodes: Each source's `label`, `effect`, `model_effect` and `group`; the `position` at
            which it acts most, and all that it `acts_at`; and a head's `attends_to` and `role`.
        curve: The `faithfulness`, `error` and `kl` of the search's circuits, by `size`.
        checks: The same by `condition`: the `circuit`, all edges `without_circuit`, `random`
            circuits of its size, and the circuit with each edge only `at_positions` where it acts.
        pairs: Each pair's `clean`, `corrupt` and `circuit` metric, and whether it was `held_out`.
        groups: Nodes that do one job, from the input to the answer: a short title (`group`), the
            job in words (`name`), its `nodes`, and their `effect` and `model_effect` together.
        group_edges: The edges between two groups, by the `kind` of input that they feed.
        left_out: The nodes outside the circuit whose `model_effect` is at least 0.1 in size.
        scores: Every edge of the model, best first: its learned `score`, which is not an effect,
            and the `size` of the smallest circuit that holds it.
        example: One pair as tokens (`clean`, `corrupt`), its `answers`, `wrong` and `positions`.
        task: The task that was searched.
        why_none: Why no circuit was found, if none was.

    Example:
        >>> circuit = cp.find_circuit("wired-2l", cp.make_task("induction", "wired-2l", n=8))
        >>> circuit.groups["group"].tolist()
        ['embed', 'previous-token heads', 'induction heads']
        >>> sorted(circuit.at(3)["target"])
        ['L0H0.v', 'L1H0.k', 'logits']
        >>> circuit.sentences()[0]
        'wired-2l has a circuit of 3 edges, of 81, through 2 heads. ...'
        >>> circuit.write_to("circuit.json")
    """

    edges: pd.DataFrame
    nodes: pd.DataFrame = field(default_factory=partial(_empty, "nodes"))
    curve: pd.DataFrame = field(default_factory=partial(_empty, "curve"))
    checks: pd.DataFrame = field(default_factory=partial(_empty, "checks"))
    pairs: pd.DataFrame = field(default_factory=partial(_empty, "pairs"))
    groups: pd.DataFrame = field(default_factory=partial(_empty, "groups"))
    group_edges: pd.DataFrame = field(default_factory=partial(_empty, "group_edges"))
    left_out: pd.DataFrame = field(default_factory=partial(_empty, "left_out"))
    scores: pd.DataFrame = field(default_factory=partial(_empty, "scores"))
    example: dict[str, Any] = field(default_factory=dict)
    task: Task | None = None
    why_none: str = ""

    @property
    def found(self) -> bool:
        """Whether there is a circuit. If not, `why_none` says why."""
        return not self.why_none

    @property
    def attrs(self) -> dict[Hashable, Any]:
        """The model, the settings, and the mean clean and corrupt metrics."""
        return self.edges.attrs

    def at(self, n_edges: int) -> pd.DataFrame:
        """Give the search's circuit of another size.

        Args:
            n_edges: The most edges. There may be a few fewer, since a path joins as a whole.

        Returns:
            Those rows of `scores`, which `cp.evaluate_circuit` takes.
        """
        kept = self.scores["size"] <= check_integer("n_edges", n_edges, low=0)
        return self.scores[kept].reset_index(drop=True)

    def sentences(self) -> list[str]:
        """Tell the finding, as printing does.

        Returns:
            The headline, the checks, a sentence for each group, and what was left out.
        """
        attrs = self.attrs
        if self.checks.empty and self.found:  # It was read from a file that has only edges.
            edges = _count(len(self.edges), "edge")
            return [f"A circuit of {edges}, not yet tested.", "Pass it to cp.evaluate_circuit."]
        metric = (
            f"The metric ({attrs['settings']['metric']}) is {attrs['clean']:.2f} on the clean "
            f"prompts and {attrs['corrupt']:.2f} on the corrupt ones."
        )
        if not self.found:
            return [f"No circuit was found in {attrs['model']}.", self.why_none, metric]
        checks = self.checks.set_index("condition")
        whole, heads = checks.loc["circuit"], int(self.nodes["head"].notna().sum())
        spread = "" if pd.isna(whole["faithfulness_sem"]) else f" ± {whole['faithfulness_sem']:.2f}"
        kept = checks["faithfulness"].map(two_places)
        n_held_out, n_effects = int(whole["n_pairs"]), attrs["n_effect_pairs"]
        on = "" if n_effects == n_held_out else f", on {n_effects} of those pairs"
        n_distinct = attrs.get("n_distinct_held_out", n_held_out)
        copies = "" if n_distinct == n_held_out else f" ({n_distinct} distinct)"
        return [
            f"{attrs['model']} has a circuit of {_count(len(self.edges), 'edge')}, of "
            f"{attrs['n_edges']:,}, through {_count(heads, 'head')}. Its faithfulness is "
            f"{kept['circuit']}{spread} on {_count(n_held_out, 'held-out pair')}{copies}.",
            *self._doubts(whole["faithfulness"], checks.loc["random", "faithfulness"]),
            f"From input to answer, with the share of the gap that is lost without each step{on}:",
            *(f"{step}. {text}" for step, text in enumerate(self.groups["sentence"], 1)),
            *self._left_out(),
            f"A pair's error is {whole['error']:.2f} of the gap, and the KL divergence "
            f"{whole['kl']:.2f}. Kept only where it acts, the circuit has {kept['at_positions']}; "
            f"all other edges have {kept['without_circuit']}, and random circuits "
            f"{kept['random']}.",
            metric,
        ]

    _sentences = sentences

    def write_to(self, path: PathLike, format: str | None = None) -> None:
        """Write this to a file, as `cp.export` does.

        Args:
            path: A `.json` file, which `cp.read_circuit` reads.
            format: `"mib"` writes only the edges and scores, as the graph of EAP-IG and MIB.
        """
        write_circuit(vars(self), path, format)

    def __repr__(self) -> str:
        headline, *rest = self.sentences()
        indented = partial(textwrap.fill, initial_indent="  ", subsequent_indent="     ")
        return "\n".join([textwrap.fill(headline, _WIDTH), *(indented(s, _WIDTH) for s in rest)])

    def _repr_html_(self) -> str:
        from circuit_probe.views.pages.pages import circuit_fragment  # Slow to import.

        return circuit_fragment(self, self.sentences())

    def _doubts(self, faithfulness: float, of_random: float) -> list[str]:
        attrs, doubts = self.attrs, []
        if abs(faithfulness - 1) > (allowed := 1 - attrs["settings"]["faithfulness"]) + 1e-4:
            doubts.append(
                f"The held-out pairs disagree with the search, which had "
                f"{attrs['search_faithfulness']:.2f}: they are not within {allowed:.2g} of 1."
            )
        if of_random > faithfulness / 2:
            doubts.append(
                f"Random circuits of this size have {of_random:.2f}, so it may owe more to its "
                "size than to which edges it has."
            )
        if attrs["n_distinct_pairs"] < attrs["n_pairs_needed"]:
            doubts.append(
                f"The task has only {_count(attrs['n_distinct_pairs'], 'distinct pair')}, and a "
                f"model of this size wants {attrs['n_pairs_needed']}. With so few, the circuit may "
                "fit these pairs and not others."
            )
        return doubts

    def _left_out(self) -> list[str]:
        named = []
        for node in self.left_out.to_dict("records")[:_LISTED]:
            where = [f"at {position_words(node['position'], self.example['clean'])}"]
            if not pd.isna(node["attends_to"]):
                where.append(
                    f"looks at {position_words(node['attends_to'], self.example['clean'])}"
                )
            role = ["a negative mover"] if node["role"] == "suppressor" else []
            about = ", ".join([two_places(node["model_effect"]), *role, *where])
            named.append(f"{node['label']} ({about})")
        if not named:
            return []
        named += [f"{more} more"] if (more := len(self.left_out) - len(named)) else []
        return [f"Left out, though they matter in the whole model: {listing(named)}."]


def join_positions(positions: Sequence[Position]) -> str:
    """A cell of `acts_at`. It is text, so that it survives any file."""
    return ", ".join(map(str, positions))


def split_positions(text: str) -> list[Position]:
    names = filter(None, (name.strip() for name in text.split(",")))
    return [int(name) if name.removeprefix("-").isdecimal() else name for name in names]


def position_words(position: Position, tokens: Sequence[str]) -> str:
    """A name as it is, and an index with the example's token there."""
    return position if isinstance(position, str) else f"{int(position)} ({tokens[int(position)]!r})"


def listing(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def two_places(value: float) -> str:
    return f"{round(value, 2) + 0.0:.2f}"  # Adding zero turns −0 into 0.


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

"""The result of a circuit search: plain tables, which tell their finding in words."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from torch import Tensor

from circuit_probe.analyses.circuits.account.grouping import MINOR
from circuit_probe.analyses.circuits.account.version_1 import retell
from circuit_probe.analyses.circuits.account.words import SPANS, position_words, some
from circuit_probe.analyses.circuits.mib_graph import to_mib_graph
from circuit_probe.analyses.results import Result, counted, two_places
from circuit_probe.errors import InputError, check_choice, check_integer
from circuit_probe.inputs.files.atomic import PathLike, write_text
from circuit_probe.inputs.files.result_files import StoredResult, check_json_path
from circuit_probe.inputs.files.task_files import FUNCTION
from circuit_probe.inputs.tasks.builtin_tasks import ABOUT
from circuit_probe.inputs.tasks.task import Task
from circuit_probe.tables import make_table

COLUMNS = {
    name: columns.split()
    for name, columns in {
        "edges": "source target effect effect_sem acts_at stability",
        "nodes": "label layer head effect position attends_to role effect_sem acts_at group "
        "model_effect model_effect_sem",
        "curve": "size faithfulness faithfulness_sem error kl",
        "checks": "condition faithfulness faithfulness_sem error kl n_pairs",
        "pairs": "prompt_index held_out clean corrupt circuit",
        "groups": "group name nodes position attends_to effect effect_sem model_effect "
        "model_effect_sem role sentence acts_at minor",
        "group_edges": "source target kind n_edges effect effect_sem position target_position "
        "source_nodes target_nodes stability",
        "left_out": "label position attends_to model_effect model_effect_sem role",
        "scores": "source target rank score size stability",
    }.items()
}
"""Each table of a `Circuit`, and its columns."""

_LISTED = 8
"""The account names at most this many minor groups, and nodes that were left out."""


@dataclass(repr=False, eq=False)
class Circuit(Result):
    """What `cp.find_circuit` found. Print it for the finding in words.

    Every figure is measured on held-out pairs, and every effect is exact and a share of the gap.
    An `effect` is the fall in the circuit's metric when that part alone leaves the circuit. A
    `model_effect` is the fall in the whole model's when that part takes its corrupt output.

    Attributes:
        edges: `source`, `target`, `effect`, and the positions of the source that it `acts_at`.
            After a search with several seeds, `stability` is the share of them that chose it.
        nodes: Each source's `label`, `effect`, `model_effect` and `group`; the `position` at
            which it acts most, and all that it `acts_at`; and a head's `attends_to` and `role`.
        curve: The `faithfulness`, `error` and `kl` of the search's circuits, by `size`.
        checks: The same by `condition`: the `circuit`, all edges `without_circuit`, `random`
            circuits of its size, and the circuit with each edge only `at_positions` where it acts.
        pairs: Each pair's `clean`, `corrupt` and `circuit` metric, and whether it was `held_out`.
        groups: Alike nodes, from the input to the answer: a short title (`group`), the job in
            words (`name`), its `nodes`, and their `effect` and `model_effect` together. Each has
            the group's `position`, `attends_to` and `role`. The account only lists a `minor` one.
        group_edges: The edges between two groups, by the `kind` of input that they feed, the
            `position` at which their `source_nodes` write, and the `target_position` at which
            their `target_nodes` act on that.
        left_out: The nodes outside the circuit whose `model_effect` is at least 0.1 in size.
        scores: Every edge of the model, by `rank` from 1, with the `size` of the smallest circuit
            that holds it. Its learned `score` is not an effect, and its sign means nothing.
        example: One pair as tokens (`clean`, `corrupt`), its `answers`, `wrong` and `positions`;
            and for each clean token its position (`names`), and in a chat its role (`roles`). If
            the answer is scored `whole`, all but its last token follow the prompts.
        task: The task that was searched.
        why_none: Why no circuit was found, if none was.
        superseded: A circuit that release 0.3 stored is retold when it is read. This has the
            columns that may have changed, as they were stored, by table.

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

    kind = "circuit"
    columns = dict.fromkeys(COLUMNS, ()) | {"edges": ("source", "target")}

    edges: pd.DataFrame
    nodes: pd.DataFrame = field(default_factory=pd.DataFrame)
    curve: pd.DataFrame = field(default_factory=pd.DataFrame)
    checks: pd.DataFrame = field(default_factory=pd.DataFrame)
    pairs: pd.DataFrame = field(default_factory=pd.DataFrame)
    groups: pd.DataFrame = field(default_factory=pd.DataFrame)
    group_edges: pd.DataFrame = field(default_factory=pd.DataFrame)
    left_out: pd.DataFrame = field(default_factory=pd.DataFrame)
    scores: pd.DataFrame = field(default_factory=pd.DataFrame)
    example: dict[str, Any] = field(default_factory=dict)
    task: Task | None = None
    why_none: str = ""
    superseded: dict[str, dict[str, list[Any]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Add the columns that were not measured, as in a circuit from another tool."""
        if "rank" not in self.scores:
            self.scores = self.scores.assign(rank=np.arange(len(self.scores)) + 1)
        for name, table in self.tables.items():
            if missing := [column for column in COLUMNS[name] if column not in table]:
                setattr(self, name, table.assign(**dict.fromkeys(missing, np.nan)))

    @property
    def found(self) -> bool:
        """Whether there is a circuit. If not, `why_none` says why."""
        return not self.why_none

    def at(self, n_edges: int) -> pd.DataFrame:
        """Give the search's circuit of another size.

        Args:
            n_edges: The most edges. There may be up to 30% fewer, since a path joins as a whole,
                and so do edges that balance each other. `scores[:n]` has exactly `n`.

        Returns:
            Those rows of `scores`, which `cp.evaluate_circuit` takes.
        """
        kept = self.scores["size"] <= check_integer("n_edges", n_edges, low=0)
        return self.scores[kept].reset_index(drop=True)

    def sentences(self) -> list[str]:
        """Tell the finding, as printing does.

        Returns:
            The headline, a sentence for each main group, what is minor or left out, and the checks.
        """
        attrs = self.attrs
        if self.checks.empty and self.found:  # It was read from a file that has only edges.
            edges = counted(len(self.edges), "edge")
            what = "it" if len(self.edges) else ".at(n), its best n edges,"
            advice = f"Pass {what} to cp.evaluate_circuit."
            return [f"A circuit of {edges}, not yet tested.", advice]
        gap = (
            f"The gap is the metric ({attrs['settings']['metric']}) on the clean prompts, "
            f"{two_places(attrs['clean'])}, minus that on the corrupt ones, "
            f"{two_places(attrs['corrupt'])}."
        )
        if not self.found:
            return [f"No circuit was found in {attrs['model']}.", self.why_none, gap]
        checks = self.checks.set_index("condition")
        whole, heads = checks.loc["circuit"], int(self.nodes["head"].notna().sum())
        kept = checks["faithfulness"].map(two_places)
        n_held_out, n_effects = int(whole["n_pairs"]), attrs["n_effect_pairs"]
        on = "" if n_effects == n_held_out else f", on {n_effects} of those pairs"
        n_distinct = attrs.get("n_distinct_held_out", n_held_out)
        copies = "" if n_distinct == n_held_out else f" ({n_distinct} distinct)"
        main = self.groups.loc[~self.groups["minor"], "sentence"]
        return [
            f"{attrs['model']} has a circuit of {counted(len(self.edges), 'edge')}, of "
            f"{attrs['n_edges']:,}, through {counted(heads, 'head')}. Its faithfulness is "
            f"{two_places(whole['faithfulness'], whole['faithfulness_sem'])} on "
            f"{counted(n_held_out, 'held-out pair')}{copies}.",
            *self._doubts(whole["faithfulness"], checks.loc["random", "faithfulness"]),
            f"From input to answer, with the share of the gap that is lost without each step{on}:",
            *(f"{step}. {text}" for step, text in enumerate(main, 1)),
            *self._lesser_parts(),
            f"Faithfulness is {kept['at_positions']} with each edge restricted to the positions "
            f"where it acts, {kept['without_circuit']} with only the edges outside the circuit, "
            f"and {kept['random']} for random circuits of its size.",
            f"Its mean error on a pair is {whole['error']:.2f} of the gap, and its KL divergence "
            f"from the model's predictions is {whole['kl']:.2f}.",
            f"{gap} Faithfulness is the share of the gap that a circuit keeps.",
            *self._positions(),
        ]

    def write_to(self, path: PathLike, format: str | None = None) -> None:
        """Write this to a file, as `cp.export` does.

        Args:
            path: A `.json` file, for `cp.read_circuit`, or an `.html` page that works offline.
            format: `"mib"` writes only the edges and their ranking, as EAP-IG's and MIB's graph.
        """
        check_choice("format", format, (None, "mib"))
        if format is None:
            super().write_to(path)
        else:
            check_json_path(path)
            write_text(path, json.dumps(to_mib_graph(self.edges, self.scores)) + "\n")

    def _doubts(self, faithfulness: float, of_random: float) -> list[str]:
        attrs, doubts = self.attrs, []
        if abs(faithfulness - 1) > (allowed := 1 - attrs["settings"]["faithfulness"]) + 1e-4:
            doubts.append(
                f"On the held-out pairs it misses the aim, which is to be within {allowed:.2g} of "
                f"1. On the pairs that chose it, it had {attrs['search_faithfulness']:.2f}."
            )
        if (unsure := int((self.edges["stability"] < 1).sum())) > 0:
            doubts.append(f"The seeds disagree on {unsure} of its edges; see their stability.")
        if of_random > faithfulness / 2:
            doubts.append(
                f"Random circuits of this size have {of_random:.2f}, so it may owe more to its "
                "size than to which edges it has."
            )
        if attrs["n_distinct_pairs"] < attrs["n_pairs_needed"]:
            doubts.append(
                f"The task has only {counted(attrs['n_distinct_pairs'], 'distinct pair')}, and a "
                f"model of this size wants {attrs['n_pairs_needed']}. With so few, the circuit may "
                "fit these pairs and not others."
            )
        return doubts

    def _lesser_parts(self) -> list[str]:
        minor = self.groups[self.groups["minor"]].sort_values("effect", key=abs, ascending=False)
        weak = [_minor_words(group) for group in minor.to_dict("records")]
        absent = [self._node_words(node) for node in self.left_out.to_dict("records")]
        lists = {"Weaker groups": weak, "Left out, though they matter in the whole model": absent}
        return [f"{title}: {some(named, _LISTED)}." for title, named in lists.items() if named]

    def _positions(self) -> list[str]:
        """What our own names for positions mean. The user knows theirs."""
        meanings = SPANS | ABOUT.get(getattr(self.task, "name", ""), ("", {}))[1]
        said = [f"{at} is {meanings[at]}" for at in self.example["names"] if at in meanings]
        cited = (x[at] for x in (self.nodes, self.left_out) for at in ("position", "attends_to"))
        if any(isinstance(at, int) for column in cited for at in column):
            said.append("a numbered token's text is from one pair")
        return [f"Positions: {'; '.join(dict.fromkeys(said))}."] if said else []

    def _node_words(self, node: Mapping[Any, Any]) -> str:
        words = [two_places(node["model_effect"])]
        if node["role"] == "suppressor":
            words.append("a suppressor")
        for verb, position in (("at", node["position"]), ("looks at", node["attends_to"])):
            if not pd.isna(position):
                words.append(f"{verb} {position_words(position, self.example)}")
        return f"{node['label']} ({', '.join(words)})"

    def _values(self) -> dict[str, Any]:
        task = self.task
        arguments = task and task.arguments() | {"metric": task.metric_name}
        return super()._values() | {"task": arguments, "task_name": task and task.name}

    @classmethod
    def _migrated(cls, stored: StoredResult) -> StoredResult:
        values = stored.values
        name, arguments = values.pop("task_name"), values["task"]
        if arguments is not None:
            if arguments["metric"] == FUNCTION:
                arguments["metric"] = _lost_metric
            if stored.version == 1:
                _words_are_not_roles(arguments)
            values["task"] = Task(**arguments)
            values["task"].name = name
        if stored.version == 1 and values["example"]:
            values["superseded"] = retell(stored.tables, values["example"])
        return stored


def make_circuit(
    tables: Mapping[str, pd.DataFrame],
    attrs: Mapping[str, Any],
    example: dict[str, Any],
    task: Task,
    why_none: str,
) -> Circuit:
    """From the tables that a search made, whose `scores` are in the order of their rank."""
    whole = Circuit(**{"edges": pd.DataFrame(), **tables})
    whole.edges = whole.edges.sort_values("effect", key=abs, ascending=False, kind="stable")
    final = {name: make_table(x[COLUMNS[name]], attrs) for name, x in whole.tables.items()}
    return Circuit(**final, example=example, task=task, why_none=why_none)


def _minor_words(group: Mapping[Any, Any]) -> str:
    """Such as `L10H7 (-0.04, but -0.41 in the whole model)`."""
    effects = two_places(group["effect"])
    if abs(group["model_effect"]) >= MINOR > abs(group["effect"]):
        effects += f", but {two_places(group['model_effect'])} in the whole model"
    return f"{group['group'] if ',' in group['nodes'] else group['nodes']} ({effects})"


def _words_are_not_roles(arguments: dict[str, Any]) -> None:
    """In version 1, a chat's position "user" or "system" was that word, and not a message."""
    if any(isinstance(part, dict) for prompt in arguments["clean"] for part in prompt):
        for places in arguments["positions"].values():
            places[:] = [{"span": at} if at in ("user", "system") else at for at in places]


def _lost_metric(logits: Tensor, prompt_index: Tensor) -> NoReturn:
    raise InputError(
        "This task's metric was a function, which a file cannot hold. Give it again, with "
        'cp.Task(**circuit.task.arguments() | {"metric": your_function}).'
    )

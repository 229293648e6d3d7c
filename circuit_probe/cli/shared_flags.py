"""The flags that several commands share. Nothing here imports torch or pandas until it is used."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import circuit_probe as cp
from circuit_probe.cli.flag_groups import flag, given, one_or_range, refuse
from circuit_probe.errors import InputError

if TYPE_CHECKING:
    from torch.nn import Module


@dataclass
class LoadingFlags:
    config: Annotated[Path | None, flag("Model", "JSON config of a bare state dict.")] = None
    tokenizer: Annotated[str | None, flag("Model", "Name or folder of another tokenizer.")] = None
    revision: Annotated[str | None, flag("Model", "Hugging Face revision.")] = None
    device: Annotated[
        str | None,
        flag(
            "Model", "cpu, cuda, mps; or auto, which spreads a big model over GPUs, CPU and disk."
        ),
    ] = None
    dtype: Annotated[
        str,
        flag("Model", "Type to compute in. auto keeps the weights as stored, and uses float32."),
    ] = "float32"
    device_map: Annotated[
        str | None,
        flag("Model", "accelerate's strategy, such as balanced, or its map of modules as JSON."),
    ] = None

    def for_loading(self) -> dict[str, Any]:
        """These flags as the options of `cp.load`."""
        from circuit_probe.inputs.files.text import parse_json

        options = asdict(self)
        if self.device_map is not None and self.device_map.lstrip().startswith("{"):
            options["device_map"] = parse_json(self.device_map, "--device-map")
        return options

    def options(self) -> dict[str, Any]:
        return self.for_loading()


@dataclass
class ModelFlags(LoadingFlags):
    model: Annotated[
        str, Argument(help="A bundled name, a checkpoint, or a Hugging Face name.")
    ] = "toy-2l"
    step: Annotated[int | None, flag("Model", "Checkpoint to load.")] = None

    def load(self) -> "Module":
        options = self.for_loading()
        return cp.load(options.pop("model"), **options)

    def options(self) -> dict[str, Any]:
        """What an analysis takes of these flags, beside the loaded model."""
        return {"dtype": self.dtype}


@dataclass
class BosFlags:
    prepend_bos: Annotated[
        bool | None, flag("Model", "Start each prompt with BOS; by default, as the model does.")
    ] = None


@dataclass
class RunFlags(BosFlags):
    batch_size: Annotated[
        int | None, flag("Model", "Prompts in a batch; automatic by default.")
    ] = None


@dataclass
class PromptFlags:
    prompt: Annotated[list[str] | None, flag("Prompts", "A prompt. Repeat for more.")] = None
    prompts: Annotated[
        Path | None, flag("Prompts", "A .txt, .csv, .tsv, .jsonl or .json file.")
    ] = None
    column: Annotated[str | None, flag("Prompts", "The file's column of prompts.")] = None
    truncate: Annotated[bool, flag("Prompts", "Cut prompts to the context.", "--truncate")] = False

    def options(self, group_column: str | None = None) -> dict[str, Any]:
        from circuit_probe.inputs.files.prompt_files import read_prompt_file

        found, groups = self.prompt or [], None
        if self.prompts is not None:
            if found and group_column:
                raise InputError(
                    "A --prompt has no group. With --group-column, put it in the file."
                )
            file = read_prompt_file(self.prompts, self.column, group_column)
            found, groups = [*found, *file.prompts], file.groups
        elif self.column or group_column:
            raise InputError("--column and --group-column name columns of a file. Add --prompts.")
        return given(prompts=found or None, groups=groups, truncate=self.truncate or None)


@dataclass
class RequiredPromptFlags(PromptFlags):
    def __post_init__(self) -> None:
        if not self.prompt and self.prompts is None:
            raise InputError("This command needs text. Add --prompt TEXT or --prompts FILE.")


SeedFlag = Annotated[int | None, flag("Random repeats", "Seed of what is drawn; 0 by default.")]
SequencesFlag = Annotated[int | None, flag("Random repeats", "How many; 32 by default.")]


@dataclass
class RepeatShapeFlags:
    n_sequences: SequencesFlag = None
    period: Annotated[
        str | None, flag("Random repeats", "Block length: 40, or a range, 25,50.")
    ] = None

    def options(self) -> dict[str, Any]:
        return asdict(self) | {"period": one_or_range("--period", self.period)}


@dataclass
class RepeatFlags(RepeatShapeFlags):
    seq_len: Annotated[int | None, flag("Random repeats", "Their length; 101 by default.")] = None
    seed: SeedFlag = None


_BUILT_IN = "ioi, greater-than, induction, agreement or capitals"


@dataclass
class OptionalTaskFlags:
    task: Annotated[
        str | None, flag("Task", f"A file of pairs, or {_BUILT_IN}.", metavar="FILE|NAME")
    ] = None
    metric: Annotated[str | None, flag("Task", "logit_diff, prob_diff, log_prob or kl.")] = None
    n_pairs: Annotated[int | None, flag("Task", "Pairs of a named task; 64 by default.")] = None
    columns: Annotated[
        str | None, flag("Task", "A file's own column names, such as clean=prefix,answers=target.")
    ] = None
    unequal: Annotated[
        str | None, flag("Task", "Twins of different lengths: refuse (the default), align or drop.")
    ] = None
    long_answers: Annotated[
        str | None, flag("Task", "Answers of several tokens: refuse (the default) or first.")
    ] = None

    def __post_init__(self) -> None:
        """A file is read at once, so that a fault in it shows before the model is loaded."""
        options = given(metric=self.metric, n_pairs=self.n_pairs, columns=self.columns)
        options |= given(unequal=self.unequal, long_answers=self.long_answers)
        if self.task is None:
            refuse(options, "without --task")
        else:
            from circuit_probe.jobs.sweeps.task_source import TaskChoice

            self.choice = TaskChoice.of(self.task, **options)

    def fitted(self, model: "Module", bos: BosFlags, seed: int | None) -> "cp.Task":
        """The file's task, or a built-in one drawn for this model's tokenizer."""
        return self.choice.fitted(model, seed=seed or 0, prepend_bos=bos.prepend_bos)


@dataclass
class TaskFlags(OptionalTaskFlags):
    seed: Annotated[int | None, flag("Task", "Seed of a named task; 0 by default.")] = None

    def __post_init__(self) -> None:
        if self.task is None:
            raise InputError(f"This command needs --task: a file, {_BUILT_IN}.")
        super().__post_init__()
        if not self.choice.is_named:
            refuse(given(seed=self.seed), "to a task file")

    def arguments(self, model: ModelFlags, bos: BosFlags) -> "tuple[Module, cp.Task]":
        """The loaded model and its task."""
        loaded = model.load()
        return loaded, self.fitted(loaded, bos, self.seed)

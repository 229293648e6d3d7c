"""The command `explain`: why a model said one token on one prompt."""

from pathlib import Path
from typing import Annotated

import circuit_probe as cp
from circuit_probe.cli.flag_groups import flag, given
from circuit_probe.cli.output import Plot
from circuit_probe.cli.shared_flags import ModelFlags, RunFlags
from circuit_probe.cli.terminal import note, say
from circuit_probe.errors import InputError

_WHOLE_RESULT = (".html", ".htm", ".json")


def explain(
    prompt: Annotated[str, flag("Prediction", "The text before the token.")],
    model: ModelFlags,
    running: RunFlags,
    plot: Plot,
    token: Annotated[str | None, flag("Prediction", "The token; the model's by default.")] = None,
    against: Annotated[str | None, flag("Prediction", "Why the token, and not this one?")] = None,
    chat: Annotated[bool, flag("Prediction", "Send the prompt as a chat.", "--chat")] = False,
    max_nodes: Annotated[int | None, flag("Prediction", "Nodes to show; 40 by default.")] = None,
    reference: Annotated[Path | None, flag("Prediction", "A file of prompts for means.")] = None,
    corpus: Annotated[Path | None, flag("Prediction", "A file of prompts for examples.")] = None,
    truncate: Annotated[
        bool, flag("Prediction", "Cut those to the context.", "--truncate")
    ] = False,
    seed: Annotated[int | None, flag("Prediction", "Seed of the control; 0 by default.")] = None,
    out: Annotated[
        Path | None, flag("Output", "A page (.html), everything (.json), or the nodes as a table.")
    ] = None,
) -> None:
    """Explain one prediction: the tokens, heads and neurons behind it, and their exact effects."""
    from circuit_probe.inputs.files.atomic import check_writable
    from circuit_probe.inputs.files.export import table_format
    from circuit_probe.inputs.files.prompt_files import read_prompt_file

    whole = out is not None and out.suffix.lower() in _WHOLE_RESULT
    if out is not None:
        try:
            whole or table_format(out)
        except InputError:
            raise InputError(
                f"--out {out} must end in .html, .json, or a table's ending such as .csv."
            ) from None
        check_writable(out)
    files = given(reference=reference, corpus=corpus)
    options = given(model, running, against=against, max_nodes=max_nodes, seed=seed)
    options |= {name: read_prompt_file(path).prompts for name, path in files.items()}
    text = [{"role": "user", "content": prompt}] if chat else prompt
    why = cp.explain_prediction(model.load(), text, token, truncate=truncate, **options)
    say(str(why))
    if out is not None:
        cp.export(why if whole else why.nodes, out)
        note(f"Wrote {out}")
    plot.draw("plot_circuit", why)

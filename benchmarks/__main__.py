"""`python -m benchmarks [NAME]...` runs the named benchmarks, or all that this environment can."""

import sys

import torch

from benchmarks import (
    big_models,
    circuits,
    coverage,
    directions,
    growth,
    induction,
    interrupts,
    patching,
    peers,
    predictions,
    scoring,
    search,
    steering,
)

BENCHMARKS = {
    function.__name__: function
    for function in (
        *([scoring.toy] if peers.CLASSIC else []),
        *(
            scoring.short,
            scoring.long,
            scoring.attached,
            scoring.scaling,
        ),
        *(circuits.trigrams, circuits.discovery, circuits.composition),
        *(
            patching.patches,
            patching.gradients,
            patching.edges,
            patching.pairs,
            patching.other_models,
        ),
        *(search.greater_than, search.ioi, search.mib, search.other_tasks),
        *(patching.directions, patching.capitals, patching.neurons),
        *(predictions.explained_nodes, predictions.explaining_gpt2, predictions.explaining_smollm2),
        *(steering.generating, steering.recording, steering.streaming, big_models.big_models),
        *(directions.stories, directions.other_contrasts),
        *(directions.steering_grid, directions.two_models),
        *(induction.roles, induction.english),
        *(coverage.coverage, growth.growth, interrupts.interrupts),
    )
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"No benchmark {min(unknown)} here. Choose from {', '.join(BENCHMARKS)}.")
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()

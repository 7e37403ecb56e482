"""Run a sparsexpert command with one step of refit taken out.

Usage: ablate.py tracking|coupling|sensitivity COMMAND...
"""

import sys
from dataclasses import replace

import torch

from sparsexpert.cli import main
from sparsexpert.methods import METHODS
from sparsexpert.methods.base import Need
from sparsexpert.pruning import sensitivity
from sparsexpert.pruning.pruner import Survey

step, *command = sys.argv[1:]
if step == "tracking":
    METHODS["refit"] = replace(METHODS["refit"], needs=METHODS["refit"].needs & ~Need.DRIFT)
elif step == "coupling":
    sensitivity.is_coupled = lambda block, matrix: False
else:  # every output counts the same; budgets need sensitivities, so they go too
    sensitivity.measure_sensitivity = lambda *_: None
    Survey.sensitivity = lambda _, block: {matrix.name: torch.ones(len(matrix.weight)) for matrix in block.matrices}
    command.append("--uniform")
sys.exit(main(command))

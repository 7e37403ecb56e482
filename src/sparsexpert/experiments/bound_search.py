"""Finding the highest sparsity, or the smallest size, whose perplexity gap stays within a bound."""

import math
from collections.abc import Callable
from dataclasses import replace

from sparsexpert import progress
from sparsexpert.compression.sizing import Compress
from sparsexpert.errors import SparsexpertError
from sparsexpert.models.zeros import sparsity
from sparsexpert.results import Trial
from sparsexpert.runs.run import Run
from sparsexpert.runs.scores import Scoreboard
from sparsexpert.runs.sizes import Fit
from sparsexpert.schemes.patterns import Pattern
from sparsexpert.schemes.sizes import format_bytes
from sparsexpert.settings.commands import AdaptSettings, PruneSettings
from sparsexpert.storage.run_state import RunState
from sparsexpert.training.executor import RecipeData, discard_work, run_recipe
from sparsexpert.training.recipes import Step, compress_steps, recipe_steps

HIGHEST = 95
#: The rise in log perplexity grows by about this factor of e for each point of sparsity.
_TYPICAL_SLOPE = 0.09


def _level(gap: float) -> float:
    return math.log(max(math.log1p(max(gap, 0)), 1e-4))


def search(gap_at: Callable[[float], float], bound: float, mildest: str = "1% sparsity") -> list[Trial]:
    """Try whole percentages until one's gap is within `bound` and the next one's is not; gaps rise with them.

    Each trial is a whole run, so the next is placed by interpolation. The last trial within the bound is the answer.
    """
    within, beyond, guess = 0, HIGHEST + 1, 50.0
    gaps: dict[int, float] = {}
    while beyond - within > 1:
        percent = min(max(math.floor(guess), within + 1), beyond - 1)
        gap = gaps[percent] = gap_at(percent / 100)
        within, beyond = (percent, beyond) if gap <= bound else (within, percent)
        slope = _TYPICAL_SLOPE
        if within in gaps and beyond in gaps:
            slope = max((_level(gaps[beyond]) - _level(gaps[within])) / (beyond - within), 1e-6)
        guess = percent + (_level(bound) - _level(gap)) / slope if len(gaps) < 5 else (within + beyond) / 2
    if not within:
        raise SparsexpertError(
            f"Even {mildest} has a perplexity gap of {gaps[1]:.1%}, over --max-loss; raise the bound."
        )
    return [Trial(percent / 100, gap) for percent, gap in gaps.items()]


def search_sparsity[S: PruneSettings](
    run: Run, settings: S, data: RecipeData, scores: Scoreboard, state: RunState
) -> tuple[S, list[Trial]]:
    """Return the settings at the highest sparsity whose validation perplexity is within --max-loss, and the trials.

    Only that trial's work stays in `state`, so that running it again costs little.
    """
    offload = scores.offloads or not (isinstance(settings, AdaptSettings) or settings.distill_tokens)
    best = shared = settings.model_copy(update={"sparsity": Pattern(1.0)})

    def gap_at(fraction: float) -> float:
        nonlocal best
        trial = settings.model_copy(update={"sparsity": Pattern(fraction)})

        job = recipe_steps(trial), data, state
        found = state.once(f"trial {fraction}", lambda: scores.validate(run_recipe(run.load(offload), *job).network))
        gap = found / scores.reference - 1
        progress.note(f"At {fraction:.0%} sparsity the perplexity gap is {gap:+.1%}.")
        best, beaten = (trial, best) if gap <= bound else (best, trial)
        discard_work(state, recipe_steps(beaten), data.seed, [recipe_steps(shared)])
        return gap

    trials = search(gap_at, bound := settings.max_loss or 0.0)
    return best, trials


def search_size(
    run: Run, settings: PruneSettings, fit: Fit, data: RecipeData, scores: Scoreboard, state: RunState
) -> tuple[Compress, list[Trial]]:
    """Return the step to the smallest size whose validation perplexity is within --max-loss, and the trials.

    Sizes are about 2.5% apart. All trials share one pass for the statistics.
    """
    least, most, bound = fit.least, fit.step.size, settings.max_loss or 0.0
    trials: list[Trial] = []
    best = 0

    def steps(size: int) -> list[Step]:
        return compress_steps(settings, replace(fit.step, size=size))

    def measure(size: int) -> list[float]:
        network = run_recipe(run.load(scores.offloads or not settings.distill_tokens), steps(size), data, state).network
        return [sparsity(network), scores.validate(network)]

    def gap_at(fraction: float) -> float:
        nonlocal best
        size = round(most * (least / most) ** ((100 * fraction - 1) / (HIGHEST - 1)))
        zeros, found = state.once(f"trial {size}", lambda: measure(size))
        trials.append(Trial(zeros, gap := found / scores.reference - 1, size))
        progress.note(f"At {format_bytes(size)} the perplexity gap is {gap:+.1%}.")
        best, beaten = (size, best) if gap <= bound else (best, size)
        discard_work(state, steps(beaten), data.seed, [steps(-1)])
        return gap

    search(gap_at, bound, f"the largest size, {format_bytes(most)},")
    return replace(fit.step, size=best), trials

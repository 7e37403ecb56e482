"""Running a recipe. A step's work is saved under a hash of the steps so far, so common prefixes run once."""

import hashlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from sparsexpert.calibration.statistics import Statistics
from sparsexpert.compression.allocation import uses_saliency
from sparsexpert.compression.pruning import calibrate, prune_network
from sparsexpert.compression.sizing import Compress, calibrate_for_size, compress_network
from sparsexpert.data.batches import Example, count_tokens
from sparsexpert.hardware.memory import Cost, measured
from sparsexpert.models.structure import Network
from sparsexpert.registry import METHODS
from sparsexpert.results import DISTILLING
from sparsexpert.storage.packed_file import Parts
from sparsexpert.storage.run_state import RunState
from sparsexpert.training.recipes import Distill, Prune, Step, Teach, Train
from sparsexpert.training.teacher import topped_up, with_soft_targets


@dataclass(frozen=True)
class RecipeData:
    """What steps learn from."""

    training: Sequence[Example]
    calibration: Sequence[Example]
    #: The rows of the output head that are trained too.
    new_tokens: Sequence[int] = ()
    #: Tells apart the draws of examples that share one run state.
    seed: int | None = None
    #: The text on which a teacher is run, how many more tokens it is to generate, and the tokens that end those.
    distillation: Sequence[Example] = ()
    shortfall: int = 0
    stops: Collection[int] = ()
    #: Chooses the checkpoint of a distillation.
    validation: Sequence[Example] = ()


@dataclass
class Outcome:
    """A network after its steps, and what they reported."""

    network: Network
    notes: list[str] = field(default_factory=list)
    log: list[dict[str, float]] = field(default_factory=list)
    #: What the steps cost when they were first run.
    cost: Cost = field(default_factory=Cost)
    #: A folder with the peft adapter, if training was the only step and kept no mask.
    adapter: Path | None = None
    #: The quantised matrices, if a step made them, and their format. They are read from the run state.
    packed: Parts | None = None
    format: str = "hf"
    #: The name of each run of training.
    phases: list[str] = field(default_factory=list)
    #: The examples with a teacher's predictions, once a step has made them.
    taught: Sequence[Example] = ()

    def add_phase(self, name: str, log: list[dict[str, float]]) -> None:
        """Add the log of a run of training, whose steps and epochs go on from those before it."""
        last = self.log[-1] if self.log else {"step": -1, "epoch": -1}
        step, epoch = last["step"] + 1, int(last["epoch"] + 1)
        self.log += [
            e | {"step": e["step"] + step, "epoch": e["epoch"] + epoch, "phase": len(self.phases)} for e in log
        ]
        self.phases.append(name)


def steps_key(steps: Sequence[Any], seed: int | None) -> str:
    """Return a hash of the weights after `steps`. Comparisons store their rows under it, so its text is fixed."""
    text = repr((seed, tuple(steps))).replace("fraction=", "share=").replace("SparsityOptions(", "Selecting(")
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _part_names(steps: Sequence[Step], seed: int | None) -> Iterator[tuple[str, str]]:
    """Yield where each step keeps what serves any sparsity or size, and where it keeps the rest."""
    for count, step in enumerate(steps):
        own = shared = steps_key(steps[: count + 1], seed)
        if isinstance(step, Prune):
            kind = step.method, bool(step.settings.pattern.group), uses_saliency(METHODS[step.method], step.settings)
            shared = steps_key([*steps[:count], kind], seed)
        elif isinstance(step, Compress):
            shared = steps_key([*steps[:count], "any size", step.layout], seed)
        yield shared, own


def discard_work(state: RunState, steps: Sequence[Step], seed: int | None, keep: Iterable[Sequence[Step]]) -> None:
    """Delete the saved work of `steps`, but for what the recipes in `keep` begin with."""
    wanted = {name for other in keep for names in _part_names(other, seed) for name in names}
    for name in sorted({*itertools.chain(*_part_names(steps, seed))} - wanted):
        state.within(name).clear()


def _calibrate(network: Network, step: Prune | Compress, examples: Sequence[Example], state: RunState) -> Statistics:
    if isinstance(step, Compress):
        return calibrate_for_size(network, examples, state, step.layout)
    return calibrate(network, METHODS[step.method], examples, step.settings, state)


def _train(outcome: Outcome, step: Train, data: RecipeData, state: RunState, alone: bool) -> None:
    # peft and the Trainer take 100 MB, which a run without training does not need.
    from sparsexpert.training.callback import EfficientXpertCallback
    from sparsexpert.training.trainer import train

    loop = [EfficientXpertCallback([e.ids for e in data.calibration], **dict(step.loop))] if step.loop else []
    # peft alone has no modules for a routed expert's adapters.
    plain = alone and not (loop or step.schedule.masked or outcome.network.is_mixture)
    outcome.adapter = state.folder / "adapter" if plain else None
    outcome.network, log = train(
        outcome.network, data.training, step.schedule, state, data.new_tokens, loop, outcome.adapter
    )
    outcome.add_phase(step.schedule.phase, log)


def _teach(outcome: Outcome, step: Teach, data: RecipeData, state: RunState) -> None:
    examples = topped_up(outcome.network, data.distillation, data.shortfall, data.stops, step.seed, state)
    if added := count_tokens(examples[len(data.distillation) :]):
        outcome.notes.append(
            f"The data is short of --distill-tokens, so the teacher generated {added:,} tokens from its openings."
        )
    outcome.taught = with_soft_targets(outcome.network, examples, state)


def _distill(outcome: Outcome, step: Distill, data: RecipeData, state: RunState) -> None:
    from sparsexpert.training.distillation import distill_scales, distill_weights, outcome_note

    examples = outcome.taught, data.validation
    if outcome.packed:
        outcome.packed, log = distill_scales(outcome.network, outcome.packed, *examples, step.seed, state)
    else:
        outcome.network, log = distill_weights(outcome.network, *examples, step.masked, step.seed, state)
    outcome.add_phase(DISTILLING, log)
    outcome.notes.append(outcome_note(log))


def run_recipe(network: Network, steps: Sequence[Step], data: RecipeData, state: RunState) -> Outcome:
    """Run the steps on `network`, and use the outcome's network from then on. Work in `state` is not redone."""
    outcome = Outcome(network)

    @contextmanager
    def timed(name: str) -> Iterator[RunState]:
        with measured(network.device) as cost:
            yield state.within(name)
        outcome.cost += Cost(**state.within(name).once("cost", partial(asdict, cost)))

    for step, (shared, own) in zip(steps, _part_names(steps, data.seed), strict=True):
        if isinstance(step, Prune | Compress):
            with timed(shared) as part:
                statistics = _calibrate(outcome.network, step, data.calibration, part)
        with timed(own) as part:
            match step:
                case Prune():
                    outcome.notes += prune_network(
                        outcome.network, METHODS[step.method], statistics, step.settings, part
                    )
                case Compress():
                    outcome.packed, notes = compress_network(outcome.network, statistics, step, part)
                    outcome.notes, outcome.format = outcome.notes + notes, step.format
                case Train():
                    _train(outcome, step, data, part, alone=len(steps) == 1)
                case Teach():
                    _teach(outcome, step, data, part)
                case Distill():
                    _distill(outcome, step, data, part)
    return outcome

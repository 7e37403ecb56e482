"""What each long command needs of memory and disk, and whether it holds the whole model."""

from dataclasses import dataclass

from sparsexpert import distributed
from sparsexpert.compression.allocation import Allocation
from sparsexpert.compression.domain_statistics import statistics_bytes
from sparsexpert.errors import SparsexpertError
from sparsexpert.hardware.devices import free_memory
from sparsexpert.methods.block_rounding import BLOCKS
from sparsexpert.methods.quantisation import TILES, quantisation_method
from sparsexpert.planning.footprint import ROOM, SOLVER, WEIGHTS, WINDOW, Footprint, Sizes
from sparsexpert.registry import FORMATS, METHODS, Method, Need
from sparsexpert.settings.commands import AdaptSettings, ExportSettings, PruneSettings
from sparsexpert.settings.groups import SparsityOptions
from sparsexpert.training.recipes import DISTILLATION_RANK
from sparsexpert.training.teacher import BYTES_PER_TARGET

#: A model is held whole only if that leaves the rest of the free memory.
_COMFORTABLE = 0.8
#: The tokenizer's files, the card and the report.
_SMALL_FILES = 2**25
_DISTILLED = "lower --distill-tokens"


@dataclass(frozen=True)
class Demand:
    """The bytes of memory and of disk that a run needs, each keyed by a hint on how to lower it."""

    memory: Sizes
    disk: Sizes
    #: The whole model is never in the memory of one device.
    streams: bool = True


def _added(*parts: Sizes) -> Sizes:
    return {hint: sum(part.get(hint, 0) for part in parts) for some in parts for hint in some}


def _largest(*phases: Sizes) -> Sizes:
    return max(phases, key=lambda parts: sum(parts.values()))


def fits_whole(sizes: Footprint, beside: int) -> bool:
    """Say whether the whole model fits in rank zero's free memory with `beside` more bytes."""
    return distributed.broadcast_result(lambda: sizes.whole + beside < _COMFORTABLE * free_memory(sizes.device))


def _output(sizes: Footprint, itemsize: int) -> int:
    return sizes.meta.model.num_parameters() * itemsize + _SMALL_FILES


def _needs(settings: PruneSettings) -> Need:
    return METHODS[settings.method].needs if settings.method else Need.NOTHING


def _disk(sizes: Footprint, settings: PruneSettings, tokens: int, itemsize: int, copies: int) -> Sizes:
    """Return the disk for `copies` of the blocks in the run state, and more for width pruning and for a search."""
    pattern = settings.pattern
    later = (copies + pattern.width + settings.searches) * sizes.blocks + _output(sizes, itemsize)
    return sizes.run_state_bytes(_needs(settings), tokens, bool(pattern.group), later)


def _trained(sizes: Footprint, settings: PruneSettings, work: Sizes, disk: Sizes, shardable: bool = True) -> Demand:
    """Return what a run that trains needs. Under a launcher, a model that does not fit one device is sharded."""
    shardable = shardable and distributed.world_size() > 1
    if settings.stream and not shardable:
        raise SparsexpertError(
            "In a run that trains, --stream shards the model among devices; start it with torchrun, and with a recipe "
            "other than efficientxpert."
        )
    predictions = (settings.distill_tokens or 0) * BYTES_PER_TARGET
    teacher = {_DISTILLED: 2 * predictions * (sizes.device.type != "cuda")}
    work = _added(_largest(work, sizes.training(DISTILLATION_RANK * bool(predictions))), teacher)
    streams = shardable and (settings.stream or not fits_whole(sizes, sum(work.values())))
    held = sizes.offloaded + sizes.blocks // distributed.world_size() if streams else sizes.whole
    memory = _added(work, {"shard it over more devices with torchrun, or use a smaller model": held})
    return Demand(memory, _added(disk, {ROOM: 2 * streams * sizes.blocks, _DISTILLED: predictions}), streams)


def _pruned(sizes: Footprint, settings: PruneSettings, tokens: int, itemsize: int) -> Demand:
    """Without training, the whole model is held only to generate text, which is slow otherwise."""
    generates = not settings.no_eval or bool(settings.keep_general)
    streams = settings.stream or not generates or not fits_whole(sizes, sizes.one_pass)
    pruning = _added(sizes.solving(_needs(settings), tokens), {WEIGHTS: sizes.offloaded})
    memory = pruning if streams else _largest(pruning, {WEIGHTS: sizes.whole, WINDOW: sizes.one_pass})
    return Demand(memory, _disk(sizes, settings, tokens, itemsize, 1), streams)


def for_prune(sizes: Footprint, settings: PruneSettings, tokens: int, itemsize: int) -> Demand:
    """Return what `prune` needs."""
    tokens = round(tokens / (1 - settings.keep_general))
    demand = _pruned(sizes, settings, tokens, itemsize)
    return (
        _trained(sizes, settings, sizes.solving(_needs(settings), tokens), demand.disk)
        if settings.distill_tokens
        else demand
    )


def _vocabulary_solving(sizes: Footprint) -> Sizes:
    return {WEIGHTS: sizes.offloaded + 22 * sizes.meta.model.get_input_embeddings().weight.numel()}


def _sized_disk(sizes: Footprint, settings: PruneSettings, tokens: int, size: int) -> Sizes:
    return sizes.run_state_bytes(TILES.needs, tokens, False, (2 + settings.searches) * size + _SMALL_FILES)


def for_compress(sizes: Footprint, settings: PruneSettings, tokens: int, itemsize: int, size: int) -> Demand:
    """Return what `compress` needs for a file of `size` bytes. It streams when `prune` would."""
    tokens = round(tokens / (1 - settings.keep_general))
    pruning = _pruned(sizes, settings.model_copy(update={"method": "refit"}), tokens, itemsize)
    disk = _added(_sized_disk(sizes, settings, tokens, size), pruning.disk if settings.sparsity else {})
    if settings.distill_tokens:
        return _trained(sizes, settings, _largest(sizes.solving(TILES.needs, tokens), _vocabulary_solving(sizes)), disk)
    memory = {WEIGHTS: 0} | _largest(pruning.memory, _vocabulary_solving(sizes))
    memory[WEIGHTS] += memory.pop(SOLVER, 0)
    return Demand(memory, disk, pruning.streams)


def for_adapt(sizes: Footprint, settings: AdaptSettings, tokens: int, itemsize: int, size: int | None = None) -> Demand:
    """Return what `adapt` needs, for a packed file of `size` bytes if that is given."""
    tokens = round(tokens / (1 - settings.keep_general))
    work = _largest(sizes.solving(_needs(settings), tokens), sizes.training(settings.rank))
    disk = _disk(sizes, settings, tokens, itemsize, bool(settings.method))
    if size:
        work = _largest(work, sizes.solving(TILES.needs, tokens), _vocabulary_solving(sizes))
        disk = _added(_sized_disk(sizes, settings, tokens, size), disk if settings.prunes else {})
    return _trained(sizes, settings, work, disk, settings.recipe != "efficientxpert")


def for_add(sizes: Footprint, method: Method, tokens: int) -> Demand:
    """Return what `domains add` needs for `tokens` calibration tokens."""
    memory = _added(sizes.solving(method.needs, tokens, solves=False), {WEIGHTS: sizes.offloaded})
    return Demand(memory, sizes.run_state_bytes(method.needs, tokens, False, statistics_bytes(sizes.meta, method)))


def for_build(
    sizes: Footprint, settings: SparsityOptions, tokens: int, itemsize: int, method: Method, size: int | None
) -> Demand:
    """Return what `domains build` needs. `itemsize` is the bytes of a saved weight, and `size` of a packed file."""
    memory = _added(sizes.solving(method.needs, tokens), {WEIGHTS: sizes.offloaded})
    if size:
        disk = bool(settings.sparsity) * sizes.blocks + 2 * size + _SMALL_FILES
        return Demand(_largest(memory, _vocabulary_solving(sizes)), {ROOM: disk})
    return Demand(memory, {ROOM: (1 + settings.pattern.width) * sizes.blocks + _output(sizes, itemsize)})


def for_export(sizes: Footprint, settings: ExportSettings, tokens: int, itemsize: int) -> Demand:
    """Return what `export` needs. It holds the whole model only to generate text for the closing table."""
    bits, form = settings.bit_width, FORMATS[settings.format]
    needs = (BLOCKS if tokens and form.layout else quantisation_method(bits, bool(tokens))).needs
    work = sizes.solving(needs, tokens)
    work = {"leave out --data" if hint == SOLVER else hint: size for hint, size in work.items()}
    vocabulary = {WEIGHTS: 6 * sizes.meta.model.get_input_embeddings().weight.numel()}
    size = Allocation.of_bits(sizes.meta, bits, sizes.dtype).nbytes(sizes.meta, itemsize) if form.bits else sizes.whole
    if form.layout and form.stores_codes:  # it leaves the embedding and the head as they are
        size += (itemsize - 1) * sum(matrix.weight.numel() for matrix in sizes.meta.vocabulary_matrices)
    memory = _added(_largest(work, vocabulary), {WEIGHTS: sizes.offloaded})
    streams = settings.no_eval or not tokens or not fits_whole(sizes, sizes.one_pass)
    return Demand(
        memory if streams else _largest(memory, {WEIGHTS: sizes.whole, WINDOW: sizes.one_pass}),
        sizes.run_state_bytes(needs, tokens, False, size * (1 + form.stores_codes) + _SMALL_FILES),
        streams,
    )

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import sparsexpert
from sparsexpert import SparsexpertError
from sparsexpert.methods import width
from sparsexpert.methods.base import InputStatistics
from sparsexpert.models.width import cut_channels
from sparsexpert.schemes.patterns import parse_pattern
from sparsexpert.storage.run_state import RunState

QUICK = {"sparsity": "width:25%", "seq_len": 32}


def channels(folder):
    return [weight.shape[1] for weight in tiny.weights(folder).values()][-1]


def test_the_kept_channels_are_the_least_squares_fit_and_a_copy_goes_first():
    x, weight = tiny.correlated(400, 40), torch.randn(6, 40)
    x[:, 1], x[:, 2] = 3 * x[:, 0], 1e-3 * x[:, 2]
    hessian = x.T @ x
    pruned = tiny.solve("refit", weight, "width:25%", InputStatistics(hessian.float()), fisher=torch.eye(6))
    ours, mask = pruned.dequantize(), pruned.mask
    kept = mask[0]
    assert kept.sum() == 30 and not kept[2] and not (kept[0] and kept[1])
    hessian += width.DAMPING * hessian.diagonal().diag()
    expected = torch.linalg.solve(hessian[kept][:, kept], hessian[kept] @ weight.double().T).T
    torch.testing.assert_close(ours[:, kept].double(), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", tiny.UNLIKE)
def test_cutting_changes_no_output_and_stock_transformers_loads_the_result(family, notes, out, tmp_path):
    network, ids = tiny.network(family), tiny.examples()[0].ids[None]
    for block in network.blocks:
        block.matrices[-1].weight[:, block.index :: 4] = 0
    before = network.model(ids).logits
    cut_channels(network, RunState.temporary())
    torch.testing.assert_close(network.model(ids).logits, before)
    base = tiny.save(tmp_path / "base", family)
    result = sparsexpert.prune(base, notes, out, no_eval=True, **QUICK)
    assert channels(out) == 0.75 * channels(base) and result.sparsity < 1e-3
    assert f"{AutoModelForCausalLM.from_pretrained(out).num_parameters():,} of" in result.notes[0]


def test_adapt_stores_and_compare(tuned, notes, tmp_path):
    assert sparsexpert.adapt(tuned, notes, tmp_path / "a", **QUICK).comparison.loss < 0.1
    sparsexpert.domains.add(tmp_path / "store", "d", notes, model=tuned, seq_len=32)
    sparsexpert.domains.build(tmp_path / "store", tmp_path / "b", sparsity="width:25%")
    assert channels(tmp_path / "a") == channels(tmp_path / "b") == 36
    assert sparsexpert.compare(tuned, notes, tmp_path / "c", method="refit", **QUICK).entries[1].loss < 0.1


@pytest.mark.parametrize(
    "options", [{"method": "wanda"}, {"recipe": "efficientxpert"}, {"recipe": "lora-then-prune"}, {"only": "mlp"}]
)
def test_what_cannot_narrow_is_refused(base, notes, out, options):
    with pytest.raises(SparsexpertError, match="width:25%"):
        sparsexpert.adapt(base, notes, out, **QUICK, **options)


@pytest.mark.parametrize(
    ("before", "after"),
    [(11008, 8192), (8960, 6656), (14336, 10752), (1536, 1024), (1408, 1024), (5472, 4096), (48, 36)],
)
def test_the_kept_count_is_a_multiple_of_256_or_128_where_the_base_has_one(before, after):
    assert width.channels_kept(before, parse_pattern("width:25%")) == after


def test_a_rounded_width_is_reported_and_one_that_rounds_to_nothing_is_refused(notes, out, tmp_path):
    base = tiny.save(tmp_path / "base", intermediate_size=768, num_hidden_layers=1)
    with pytest.raises(SparsexpertError, match="at least 256 of the 768"):
        sparsexpert.prune(base, notes, out, sparsity="width:10%")
    result = sparsexpert.prune(base, notes, out, no_eval=True, **QUICK)
    assert channels(out) == 512 and any("removes 33.3%" in note and "of 256" in note for note in result.notes)
    assert not width.rounding_notes(11008, parse_pattern("width:25%"))

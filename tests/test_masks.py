import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsexpert.calibration.accumulators import SecondMoment
from sparsexpert.data.batches import IGNORE, Example, pack_all, pack_sequences, spread
from sparsexpert.schemes.masks import cast_keeping_zeros, cast_masked, select
from sparsexpert.schemes.patterns import Pattern, parse_pattern


def tied_scores(rows, columns, seed):
    return torch.randint(5, (rows, columns), generator=torch.Generator().manual_seed(seed)).float()


@given(st.integers(1, 9), st.integers(1, 17), st.floats(0.01, 0.99), st.booleans(), st.integers(0, 99))
def test_counts_are_exact_and_the_lowest_go(rows, columns, fraction, within_rows, seed):
    scores = tied_scores(rows, columns, seed)
    mask = select(scores, Pattern(fraction), within_rows)
    assert (~mask).sum() == round(fraction * rows * columns)
    for values, kept in zip(scores, mask, strict=True) if within_rows else [(scores, mask)]:
        assert max(values[~kept].tolist(), default=0) <= min(values[kept].tolist(), default=9)
    if within_rows:
        assert mask.sum(1).max() - mask.sum(1).min() <= 1


@given(st.integers(2, 20).flatmap(lambda m: st.tuples(st.integers(1, m - 1), st.just(m))), st.integers(0, 99))
def test_any_n_of_m_equals_a_stable_sort(pattern, seed):
    keep, group = pattern
    scores = tied_scores(3, 2 * group, seed)
    ranks = scores.view(-1, group).argsort(stable=True).argsort().view(scores.shape)
    assert torch.equal(select(scores, parse_pattern(f"{keep}:{group}")), ranks >= group - keep)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_kept_weight_never_becomes_zero(dtype):
    mask = torch.tensor([True, True, False, True])
    assert torch.equal(cast_masked(torch.tensor([1e-12, 0.0, 3.0, -2.0]), mask, dtype) != 0, mask)
    for weight in torch.tensor([[1e-44, 0.0, -2.0]]), torch.tensor([[1.0, 0.0, -2.0]]):
        assert torch.equal(cast_keeping_zeros(weight, dtype) != 0, weight != 0)


@pytest.mark.parametrize("text", ["0", "1", "50", "100%", "4:4", "0:4", "half", "nan", "-0.5"])
def test_bad_sparsities_are_refused(text):
    with pytest.raises(ValueError, match=r"2:4|50%"):
        parse_pattern(text)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [7, 200, 1001])
def test_hessians_equal_float64(dtype, width):
    rows = tiny.correlated(300, width).to(dtype)
    full, diagonal = SecondMoment(width, True, tiny.CPU), SecondMoment(width, False, tiny.CPU)
    for part in rows.split(128):
        full.add(part)
        diagonal.add(part)
    expected = rows.double().T @ rows.double()
    torch.testing.assert_close(full.all_reduce().double(), expected, rtol=1e-5, atol=1e-3)
    torch.testing.assert_close(diagonal.all_reduce().double(), expected.diagonal(), rtol=1e-5, atol=0)


def test_no_example_predicts_the_next_one():
    first = Example(torch.tensor([5, 6, 7]), torch.tensor([False, False, True]))
    batch = pack_sequences([first, Example(torch.tensor([8, 9]), torch.tensor([True, True]))], tiny.CPU)
    assert batch.targets.tolist() == [IGNORE, 7, IGNORE, 9, IGNORE]
    assert batch.positions.tolist() == [0, 1, 2, 0, 1]


@given(st.lists(st.integers(2, 30), min_size=1, max_size=20), st.integers(2, 60))
def test_packing_keeps_every_example_in_order(lengths, tokens):
    batches = pack_all(tiny.examples(lengths), tokens, tiny.CPU)
    assert [length for batch in batches for length in batch.lengths] == lengths
    assert all(len(batch.ids) <= tokens or len(batch.lengths) == 1 for batch in batches)


def test_spread_takes_evenly_spaced_examples():
    examples = tiny.examples([10] * 9)
    assert spread(examples, 30) == [examples[0], examples[4], examples[8]]
    assert spread(examples, 1) == examples[:1]

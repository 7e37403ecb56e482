"""`compress`, `domains build --size` and `compare --size`."""

import json

import pytest
import tiny
import torch

import sparsexpert
from sparsexpert import SparsexpertError, domains
from sparsexpert.calibration import fisher
from sparsexpert.cli import main
from sparsexpert.compression.pipeline import Compressor
from sparsexpert.models.loading import ModelSource
from sparsexpert.schemes.sizes import Size, format_bytes, parse_size
from sparsexpert.storage.packed_bytes import FILE
from sparsexpert.storage.packed_file import read_packed

QUICK = {"seq_len": 32, "calib_tokens": 2048, "dtype": "float32"}
TEXT = tiny.documents(count=200)


@pytest.fixture(scope="module")
def small(tuned, tmp_path_factory):
    return sparsexpert.compress(tuned, TEXT, tmp_path_factory.mktemp("sized") / "small", size="28kB", **QUICK)


@pytest.mark.parametrize(
    ("text", "expected"), [("55MB", 55e6), (" 1.2 gb", 1.2e9), ("2MiB", 2**21), ("20%", 400), ("2.5bits", 312)]
)
def test_sizes_are_read(text, expected):
    assert parse_size(text).nbytes(1000) == expected and parse_size(parse_size(text)) == parse_size(text)


@pytest.mark.parametrize("text", ["55", 55, "0MB", "-1MB", "MB", "1e3MB", "5 apples", "1,5GB", True])
def test_a_size_without_a_positive_amount_and_a_unit_is_refused(text):
    with pytest.raises(ValueError, match="as in 55MB"):
        parse_size(text)


def test_a_printed_size_is_never_below_the_true_one():
    for count in (1, 999, 1000, 12_341, 43_990_001, 10**9 - 1, 7 * 10**10 + 1):
        assert count <= parse_size(format_bytes(count)).nbytes(0) <= 1.001 * count


def test_the_file_fits_and_quality_rises_with_size(tuned, small, tmp_path):
    smaller = sparsexpert.compress(tuned, TEXT, tmp_path / "smaller", size="20kB", no_eval=True, **QUICK)
    for result, size in ((small, 28_000), (smaller, 20_000)):
        assert 0.98 * size < result.bytes == (result.out / FILE).stat().st_size <= size
    assert tiny.kl(small.out, tuned) < 0.7 * tiny.kl(smaller.out, tuned) and small.comparison.loss < 0.05
    assert small.bits.keys() > sparsexpert.inspect(small.out).matrices.keys()


def test_it_beats_rounding_to_four_bits_in_no_more_bytes(tuned, out, tmp_path):
    rounded = sparsexpert.export(tuned, tmp_path / "rounded", bits=4, data=TEXT, **QUICK)
    ours = sparsexpert.compress(tuned, TEXT, out, size=Size(rounded.bytes), **QUICK)
    assert tiny.kl(ours.out, tuned) < tiny.kl(rounded.out, tuned)


def test_the_saved_model_generates_unpacks_and_is_what_was_scored(small, out):
    unpacked = sparsexpert.export(small.out, out, format="hf").out
    assert tiny.kl(small.out, unpacked) < 1e-6
    ours, theirs = (sparsexpert.generate(path, prompt="the", max_new_tokens=5) for path in (small.out, unpacked))
    assert ours.text == theirs.text != ""
    found = sparsexpert.inspect(small.out)
    assert (found.dtype, found.sparsity) == ("packed mixed", small.sparsity) and "compress (28kB)" in found.lineage[0]
    assert "import sparsexpert" in (small.out / "README.md").read_text()


@pytest.mark.parametrize("family", tiny.UNLIKE)
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@torch.no_grad()
def test_every_family_runs_as_it_unpacks_and_stays_near_the_original(family, out):
    model, ids = tiny.model(family), tiny.examples([12])[0].ids[None]
    options = QUICK | {"calib_tokens": 512, "no_eval": True, "tokenizer": tiny.tokenizer()}
    result = sparsexpert.compress(model, TEXT, out, size="1GB", **options)
    assert any("more than is of use" in note for note in result.notes)
    packed, original = sparsexpert.load(out, dtype="float32"), model(ids).logits
    prefill = packed(ids[:, :-1], use_cache=True)
    last = packed(ids[:, -1:], past_key_values=prefill.past_key_values).logits
    plain = ModelSource(out).load(tiny.CPU, torch.float32).model(ids).logits
    errors = (torch.cat([prefill.logits, last], 1) - plain).norm(dim=2)
    assert (errors < 0.02 * plain.norm(dim=2)).all()  # int8 activations
    assert (plain - original).norm() < 0.5 * original.norm()


def test_a_size_out_of_reach_is_refused_with_the_least_that_works(base, notes, out, capsys):
    def run(size, *more):
        return main(["compress", str(base), "--data", str(notes), "--out", str(out), "--size", size, "--json", *more])

    assert run("1kB") == 1 and not any(out.parent.iterdir())
    least = capsys.readouterr().err.split()[-1].rstrip(".")
    assert run(least, "--dry-run") == 0 and not any(out.parent.iterdir())
    promised = json.loads(capsys.readouterr().out)["output_bytes"]
    assert run(least, "--no-eval") == 0
    assert 0.95 * promised < json.loads(capsys.readouterr().out)["bytes"] <= promised == parse_size(least).nbytes(0)


@pytest.mark.parametrize(
    ("options", "message"), [({}, "--size is needed"), ({"size": "1MB", "method": "wanda"}, "needs --sparsity")]
)
def test_options_that_say_too_little_are_refused(base, notes, out, options, message):
    with pytest.raises(SparsexpertError, match=message):
        sparsexpert.compress(base, notes, out, **options)


@pytest.mark.parametrize("sparsity", ["2:4", 0.6])
def test_zeros_that_are_asked_for_or_already_there_are_kept(tuned, out, tmp_path, sparsity):
    sparse = sparsexpert.prune(tuned, TEXT, tmp_path / "sparse", sparsity=sparsity, no_eval=True, **QUICK).out
    for model, more in ((sparse, {}), (tuned, {"sparsity": sparsity})):
        result = sparsexpert.compress(model, TEXT, out, size="24kB", no_eval=True, overwrite=True, **QUICK, **more)
        ours, theirs = tiny.weights(ModelSource(out).load(tiny.CPU, torch.float32)), tiny.weights(sparse)
        assert 0.98 * 24_000 < result.bytes <= 24_000
        assert not any(ours[name][weight == 0].any() for name, weight in theirs.items())


def test_a_narrowed_model_fills_its_size(tuned, out):
    result = sparsexpert.compress(tuned, TEXT, out, size="24kB", sparsity="width:50%", **QUICK)
    assert 0.98 * 24_000 < result.bytes <= 24_000 and sparsexpert.load(out).config.intermediate_size == 24


def test_max_loss_finds_the_smallest_size_from_one_pass(tuned, out, monkeypatch):
    passes, real = [], fisher.head_statistics
    monkeypatch.setattr(fisher, "head_statistics", lambda *arguments: passes.append(1) or real(*arguments))
    result = sparsexpert.compress(tuned, TEXT, out, max_loss="5%", **QUICK)
    within = min(trial.bytes for trial in result.trials if trial.loss <= 0.05)
    beyond = max(trial.bytes for trial in result.trials if trial.loss > 0.05)
    assert passes == [1] and 0.97 * within < beyond < within and 0.98 * within < result.bytes <= within


def test_a_store_builds_one_file_in_any_order_of_arrival(tuned, tmp_path):
    files = []
    for number, order in enumerate((["health", "law"], ["law", "health"])):
        store = tmp_path / f"store{number}"
        for topic in order:
            domains.add(store, topic, tiny.documents(topic, 100), model=tuned, **QUICK)
        result = domains.build(store, tmp_path / f"built{number}", size="28kB", dtype="float32")
        files.append((result.out / FILE).read_bytes())
    assert files[0] == files[1] and 0.98 * 28_000 < len(files[0]) <= 28_000 and tiny.kl(result.out, tuned) < 0.1
    assert not any("0.1.0" in note for note in result.notes)
    assert domains.build(store, tmp_path / "sparse", size="24kB", sparsity=0.5).sparsity >= 0.5


def test_a_store_without_the_fisher_is_refused(base, notes, out, tmp_path):
    domains.add(tmp_path / "store", "health", notes, model=base, method="wanda")
    with pytest.raises(SparsexpertError, match="needs refit's statistics"):
        domains.build(tmp_path / "store", out, size="20kB")


def test_a_row_of_compare_is_the_single_run(tuned, small, out):
    base, row, other = sparsexpert.compare(tuned, TEXT, out, size=["28kB", "20kB"], **QUICK).entries
    assert row.score.perplexity == pytest.approx(small.comparison.scores[-1].perplexity)
    assert 0 <= row.bytes - small.bytes <= 8 and other.label == "compress at 20kB" and base.bytes is None


def test_a_device_without_a_kernel_gives_way_to_the_cpu_unless_it_was_named(small, monkeypatch):
    monkeypatch.setattr("sparsexpert.runtime.loading.choose_device", lambda name: torch.device("mps"))
    assert sparsexpert.load(small.out).device.type == "cpu"
    with pytest.raises(SparsexpertError, match="otherwise unpack"):
        sparsexpert.load(small.out, device="mps")


def test_a_streamed_embedding_is_freed_while_blocks_are_solved_and_comes_back_compressed(tuned, out, monkeypatch):
    seen, solve_block = [], Compressor._compress_block

    def watched(compressor, *args):
        embedding = compressor.network.model.get_input_embeddings().weight
        seen.append((embedding, embedding.untyped_storage().nbytes()))
        return solve_block(compressor, *args)

    monkeypatch.setattr(Compressor, "_compress_block", watched)
    sparsexpert.compress(tuned, TEXT, out, size="28kB", no_eval=True, **QUICK)
    assert {size for _, size in seen} == {4}
    assert torch.equal(seen[0][0], read_packed(out).matrices["model.embed_tokens"].unpack())


def test_streaming_changes_no_byte_and_bfloat16_fits_too(tuned, small, out):
    streamed = sparsexpert.compress(tuned, TEXT, out, size="28kB", stream=True, **QUICK)
    assert (streamed.out / FILE).read_bytes() == (small.out / FILE).read_bytes()
    narrow = sparsexpert.compress(tuned, TEXT, out, size="28kB", overwrite=True, **QUICK | {"dtype": "bfloat16"})
    assert 0.98 * 28_000 < narrow.bytes <= 28_000 and narrow.comparison.loss < 0.05
    assert sparsexpert.generate(
        out, prompt="the dose was the fever of the court", max_new_tokens=3, dtype="bfloat16"
    ).text

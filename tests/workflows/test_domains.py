import itertools
import json
import shutil
import subprocess
import sys

import pytest
import tiny
import torch

import sparsexpert
from sparsexpert import SparsexpertError, domains
from sparsexpert.cli import main
from sparsexpert.compression.domain_statistics import statistics_bytes
from sparsexpert.registry import METHODS
from sparsexpert.storage.atomic import locked
from sparsexpert.storage.store import INDEX, Store

TOPICS = tuple(tiny.WORDS)


def fill(store, model, names=TOPICS, **options):
    for name in names:
        result = domains.add(store, name, tiny.documents(name), model=model, seq_len=32, **options)
    return result


def built(store, **options):
    return domains.build(store, store.with_name(f"expert-{len(list(store.parent.iterdir()))}"), **options).out


def contents(store):
    return {file: file.read_bytes() for file in store.rglob("*") if file.is_file() and file.name != ".lock"}


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.mark.parametrize("method", ["refit", "copal"])
def test_all_six_orders_build_identical_weights(base, tmp_path, method):
    orders = itertools.permutations(TOPICS)
    experts = [built(fill(tmp_path / "-".join(order), base, order, method=method).store) for order in orders]
    assert all(tiny.same_weights(experts[0], expert) for expert in experts[1:]) and tiny.zero_share(experts[0]) == 0.5


@pytest.mark.parametrize("method", ["refit", "copal", "wanda"])
def test_removing_is_exact_and_so_is_a_subset(base, store, method):
    before = fill(store, base, TOPICS[:2], method=method)
    earlier = built(store)
    fill(store, None, TOPICS[2:])
    assert not tiny.same_weights(earlier, built(store))
    assert tiny.same_weights(earlier, built(store, domain=TOPICS[:2]))
    assert domains.remove(store, TOPICS[2]) == before == domains.list(store)
    assert tiny.same_weights(earlier, built(store)) and len(list(store.glob("statistics-*"))) == 2


@pytest.mark.parametrize("family", tiny.UNLIKE)
@pytest.mark.parametrize("method", ["refit", "copal"])
def test_every_family_builds_and_the_size_is_foretold(store, family, method):
    live = {"model": tiny.model(family), "tokenizer": tiny.tokenizer()}
    domains.add(store, "health", tiny.documents(), method=method, seq_len=32, **live)
    read = Store.open(store).reader()
    stored = sum(tensor.nbytes for block in range(2) for tensor in read(block).values())
    assert stored == statistics_bytes(tiny.network(family), METHODS[method])
    assert sparsexpert.inspect(built(store, sparsity="4:8", **live)).pattern == "4:8"


def test_copal_from_a_store_is_copal_from_prune(base, store, out):
    fill(store, base, ["law"], method="copal", dtype="float32")
    sparsexpert.prune(base, tiny.documents("law"), out, method="copal", seq_len=32, no_eval=True, dtype="float32")
    assert tiny.same_weights(out, built(store, dtype="float32"))
    for dense, sparse in zip(tiny.weights(base).values(), tiny.weights(out).values(), strict=True):
        assert torch.equal(sparse, dense * (sparse != 0))


def test_weights_shift_the_expert_toward_a_domain(tuned, store):
    fill(store, tuned)
    experts = [built(store, sparsity=0.75, domain=choice) for choice in (["law=30", "sea"], ["law", "sea=30"])]
    law, sea = (sparsexpert.eval(*experts, data=tiny.documents(t, seed=1), seq_len=32).scores for t in ("law", "sea"))
    assert law[0].perplexity < law[1].perplexity and sea[1].perplexity < sea[0].perplexity


def test_a_running_sum_does_not_grow_and_holds_the_same_statistics(base, store, tmp_path):
    first = fill(store, base, TOPICS[:1], sum_only=True)
    assert fill(store, None, TOPICS[1:]).bytes == first.bytes and len(list(store.glob("statistics-*"))) == 1
    fill(tmp_path / "apart", base)
    torch.testing.assert_close(Store.open(store).reader()(1), Store.open(tmp_path / "apart").reader()(1))
    with pytest.raises(SparsexpertError, match="only a running sum"):
        domains.remove(store, "law")


def test_a_build_needs_no_data_and_finds_a_moved_model(base, notes, store, tmp_path, capsys):
    model, data = shutil.copytree(base, tmp_path / "model"), shutil.copy(notes, tmp_path)
    assert main(["domains", "add", str(store), "health", "--model", str(model), "--data", data]) == 0
    assert "MB of statistics" in capsys.readouterr().err
    assert not any(text.encode() in content for text in tiny.documents() for content in contents(store).values())
    (tmp_path / notes.name).unlink()
    moved = model.rename(tmp_path / "moved")
    with pytest.raises(SparsexpertError, match="give it with --model"):
        built(store)
    assert main(["domains", "build", str(store), "--model", str(moved), "--out", str(tmp_path / "e")]) == 0
    assert tiny.zero_share(tmp_path / "e") == 0.5 and str(tmp_path) not in (tmp_path / "e/sparsexpert.json").read_text()
    assert main(["domains", "list", str(store)]) == 0 and "notes.jsonl" in capsys.readouterr().out


def test_refusals_leave_the_store_as_it_was(base, store, tmp_path):
    fill(store, base, ["law"])
    before, other = contents(store), tiny.save(tmp_path / "other", seed=1)
    for call, message in [
        (lambda: fill(store, other, ["sea"]), "other weights"),
        (lambda: built(store, model=other), "other weights"),
        (lambda: domains.add(store, "LAW", ["text"]), "already has a domain"),
        (lambda: domains.add(store, "../up", ["text"]), "cannot name a domain"),
        (lambda: fill(store, None, ["sea"], method="copal"), "--method refit"),
        (lambda: fill(tmp_path / "new", None), "--model"),
        (lambda: fill(tmp_path / "new", base, method="magnitude"), "nothing to store"),
        (lambda: fill(other, base), "is not such an output"),
        (lambda: domains.remove(store, "sea"), "it holds: law"),
        (lambda: built(store, domain="law=-1"), "positive weight"),
        (lambda: domains.build(store, store, overwrite=True), "would replace the input"),
    ]:
        with pytest.raises(SparsexpertError, match=message):
            call()
    with locked(store), pytest.raises(SparsexpertError, match="in use by another run"):
        fill(store, None, ["sea"])
    assert contents(store) == before and not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*/block-001*", lambda content: content[:-1] + bytes([content[-1] ^ 1]), "block-001.* is damaged"),
        ("*/block-000*", lambda content: content[:100], "block-000.* is damaged"),
        (INDEX, lambda content: content[:50], "is damaged"),
        (INDEX, lambda content: content.replace(b'"refit"', b'"wanda"'), "is damaged"),
        (INDEX, lambda content: content.replace(b'"format_version": 2', b'"format_version": 9'), "version 9"),
    ],
)
def test_damage_is_refused(base, store, pattern, change, message):
    fill(store, base, ["law"])
    (file,) = store.glob(pattern)
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(SparsexpertError, match=message):
        built(store)
    with pytest.raises(SparsexpertError, match=message):
        domains.list(store)
    assert [entry for entry in store.parent.iterdir() if entry.suffix != ".resume"] == [store]


def test_a_kill_during_add_leaves_the_store_whole(base, notes, store):
    fill(store, base, ["law"], sum_only=True)
    earlier = built(store)
    script = (
        "import os, sys, sparsexpert.storage.store as s; s.Store._commit = lambda *_: os._exit(9);"
        "import sparsexpert; sparsexpert.domains.add(sys.argv[1], 'health', sys.argv[2])"
    )
    assert subprocess.run([sys.executable, "-c", script, store, notes], check=False).returncode == 9
    assert len(list(store.glob("statistics-*"))) == 2 and tiny.same_weights(earlier, built(store))
    assert [domain.name for domain in domains.add(store, "health", notes, resume=True).domains] == ["law", "health"]
    assert len(list(store.glob("statistics-*"))) == 1


def test_adding_reads_no_earlier_domain(base, store, monkeypatch):
    fill(store, base, TOPICS[:2])
    monkeypatch.delattr(Store, "_read")
    assert len(fill(store, None, TOPICS[2:]).domains) == len(json.loads((store / INDEX).read_text())["parts"]) == 3


def test_listing_and_removing_do_not_wait_for_torch(base, store):
    fill(store, base, TOPICS[:2])
    script = (
        "import sys; sys.modules['torch'] = None; from sparsexpert.cli import main;"
        "sys.exit(main(['domains', 'remove', sys.argv[1], 'law']) or main(['domains', 'list', sys.argv[1]]))"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, store]).returncode == 0 and len(domains.list(store).domains) == 1
    )

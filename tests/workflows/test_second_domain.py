"""Tuning an expert again, and reporting to a tracker."""

import pytest
import tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sparsexpert
from sparsexpert import SparsexpertError
from sparsexpert.reports.tables import comparison_table

OPTIONS = {"recipe": "dense", "seq_len": 64, "lr": 1e-2, "epochs": 4, "dtype": "float32"}


def test_replay_keeps_the_first_domain_and_the_table_shows_it(tuned, out, tmp_path):
    rows = [{"prompt": text[:40], "completion": "whale tide reef"} for text in tiny.documents(count=80)]
    first, law = tmp_path / "first", tiny.documents("law", 120)
    sparsexpert.adapt(tuned, tiny.write_rows(tmp_path / "pairs.jsonl", rows), first, system="Sea.", **OPTIONS)
    kept, lost = (sparsexpert.adapt(first, law, out, overwrite=True, **OPTIONS, **own) for own in ({}, {"replay": 0}))
    (before, with_replay), (_, without) = (
        [s.earlier["pairs.jsonl"] for s in r.comparison.scores] for r in (kept, lost)
    )
    assert with_replay - before < (without - before) / 4 and any("--replay" in note for note in kept.notes)
    assert "Earlier perplexity, on pairs.jsonl" in comparison_table(kept.comparison).columns
    third = sparsexpert.adapt(out, tiny.documents("sea"), tmp_path / "third", **OPTIONS | {"epochs": 1})
    assert len(third.comparison.scores[0].earlier) == 2
    again = sparsexpert.adapt(first, tmp_path / "pairs.jsonl", out, overwrite=True, **OPTIONS | {"epochs": 1})
    assert not again.comparison.scores[0].earlier and not any("--replay" in note for note in again.notes)


def test_a_tracker_gets_every_step_of_every_phase_once(base, notes, out):
    with pytest.raises(SparsexpertError, match=r"use .*tensorboard"):
        sparsexpert.adapt(base, notes, out, report_to="nowhere")
    result = sparsexpert.adapt(base, notes, out, epochs=2, seq_len=32, report_to="tensorboard")
    (folder,) = {file.parent for file in out.with_suffix(".logs").rglob("events*")}
    events = EventAccumulator(str(folder)).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [*range(1, len(result.log) + 1)] and len(result.phases) == 2
    assert [event.value for event in events] == pytest.approx([entry["loss"] for entry in result.log])

"""The suites, on small files of our own in the publishers' layouts."""

import csv
import json

import datasets
import pytest
import tiny

import sparsexpert
from sparsexpert import SparsexpertError
from sparsexpert.data.suites import load_suite

TEXTS = tiny.documents(count=30)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    items = {
        str(n): {
            "QUESTION": "Why?",
            "CONTEXTS": [text],
            "LONG_ANSWER": text[:40],
            "final_decision": ["yes", "no"][n % 2],
        }
        for n, text in enumerate(TEXTS)
    }
    (folder / "ori_pqal.json").write_text(json.dumps(items))
    (folder / "test_ground_truth.json").write_text(json.dumps({"0": "yes", "1": "no", "2": "yes"}))
    tiny.write_rows(folder / "MeQSum.jsonl", [{"CHQ": text, "Summary": text[:12]} for text in TEXTS])
    tiny.write_rows(
        folder / "casehold.jsonl", [{"context": text, "endings": list("abcde"), "label": 1} for text in TEXTS * 2]
    )
    (folder / "contract-nli").mkdir()
    for name, start in (("dev", 0), ("test", 4)):
        documents = [
            {
                "text": f"Keep secrets {n}.Pay rent.Sign.Go.",
                "spans": [[0, 15], [15, 24], [24, 29], [29, 32]],
                "annotation_sets": [{"annotations": {"k": {"choice": "NotMentioned", "spans": [1]}}}],
            }
            for n in range(start, start + 6)
        ]
        content = {"documents": documents, "labels": {"k": {"hypothesis": "Secrets stay."}}}
        (folder / "contract-nli" / f"{name}.json").write_text(json.dumps(content))
    for name, part in (("us_train.jsonl", TEXTS[:20]), ("us_test.jsonl", TEXTS[18:])):
        tiny.write_rows(folder / name, [{"text": text, "summary": text[:20]} for text in part])
    return folder


@pytest.mark.parametrize(
    ("name", "tasks"), [("health", ["PubMedQA", "MeQSum"]), ("legal", ["CaseHOLD", "ContractNLI", "BillSum"])]
)
def test_training_and_test_rows_are_disjoint(published, name, tasks):
    suite = load_suite(name, published, 128)
    assert [task.name for task in suite.tasks] == tasks and suite.documents
    assert any("MedNLI is left out" in note for note in suite.notes) == (name == "health")
    for task, source in zip(suite.tasks, suite.training, strict=True):
        assert source.content and not {pair.prompt for pair in task.records} & {pair.prompt for pair in source.content}


def test_named_tasks_take_the_place_of_the_papers(published):
    suite = load_suite("health", published, 128, ["meqsum", "PubMedQA-conclusions"])
    assert [task.name for task in suite.tasks] == ["PubMedQA-conclusions", "MeQSum"] and not suite.notes
    assert suite.tasks[0].records[0].prompt.startswith(f"Conclusion: {TEXTS[0][:40]}\n")
    with pytest.raises(SparsexpertError, match="no task billsum; it has PubMedQA,"):
        load_suite("health", published, 128, ["BillSum"])


def test_a_contracts_premise_ignores_the_evidence(published):
    pair = load_suite("legal", published, 128).tasks[1].records[0]
    assert "Keep secrets" in pair.prompt and "rent" not in pair.prompt and pair.completion == " neutral"


def test_mednli_comes_from_the_users_files_and_a_strange_file_is_named(tmp_path):
    for split in ("train", "test"):
        tiny.write_rows(
            tmp_path / f"mli_{split}_v1.jsonl", [{"sentence1": split, "sentence2": "b", "gold_label": "neutral"}]
        )
    assert [task.name for task in load_suite("health", tmp_path, 128).tasks] == ["MedNLI"]
    tiny.write_rows(tmp_path / "mli_test_v1.jsonl", [{"premise": "a"}])
    with pytest.raises(SparsexpertError, match=r"MedNLI .* lacks 'sentence1'"):
        load_suite("health", tmp_path, 128)


@pytest.mark.parametrize("header", [["Unnamed: 0", *range(12)], ["", *range(12)], range(13)])
def test_casehold_is_read_from_its_numbered_columns(tmp_path, header):
    with (tmp_path / "casehold.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *([n, text, *"abcde", *[0.5] * 5, "3.0"] for n, text in enumerate(TEXTS))])
    suite = load_suite("legal", tmp_path, 128)
    pairs = [*suite.tasks[0].records, *suite.training[0].content]
    assert {pair.prompt for pair in pairs} == {f"Citing text: {' '.join(text.split())}\nHolding:" for text in TEXTS}
    assert {(pair.completion, pair.options) for pair in pairs} == {(" d", (" a", " b", " c", " d", " e"))}


def test_tasks_load_from_their_hub_ids(monkeypatch):
    def load_dataset(path, split, name=None, data_dir=None, **_):
        def row(text):
            if "PubMedQA" in path:
                return {"question": name, "context": {"contexts": [text]}, "final_decision": "no"}
            if "casehold" in path:
                return {"citing_prompt": split + text, "label": "4", **{f"holding_{n}": str(n) for n in range(5)}}
            if "contract" in path:
                return {"premise": split + text, "hypothesis": "h", "label": "entailment"}
            return {"CHQ": text, "Summary": "s"} if "meqsum" in path else {"text": split + text, "summary": "s"}

        data = datasets.Dataset.from_list(list(map(row, TEXTS)))
        return (data.class_encode_column("label") if "contract" in path else data).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    tasks = [task for name in ("health", "legal") for task in load_suite(name, None, 128).tasks]
    assert [task.records[0].completion for task in tasks] == [" no", " s", " 4", " entailment", " s"]


def test_a_suite_trains_and_is_scored_against_the_dense_lora(published, base, tmp_path):
    suite = {"suite": "health", "data_dir": published, "seq_len": 128}
    for recipe in ("dense", "refit"):
        sparsexpert.adapt(base, out=tmp_path / recipe, recipe=recipe, train_tokens=1500, no_eval=True, **suite)
    assert str(published) not in (tmp_path / "refit" / "sparsexpert.json").read_text()
    result = sparsexpert.eval(tmp_path / "refit", tmp_path / "dense", max_new_tokens=6, **suite)
    assert [score.task for score in result.tasks[0]] == ["PubMedQA", "MeQSum"] and "MedNLI" in result.notes[0]
    assert result.relative[1].every_task.value == 1 and result.relative[0].reference == "dense"
    assert "PubMedQA" in result.relative[0].left_out
    assert (
        len(sparsexpert.compare(base, out=tmp_path / "all", method="wanda", max_rows=2, **suite).entries[1].tasks) == 2
    )

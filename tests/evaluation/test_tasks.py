import json
import random

import pytest
import tiny
import torch

import sparsexpert
from sparsexpert import SparsexpertError
from sparsexpert.evaluation.options import option_likelihoods
from sparsexpert.runtime.generation import continue_prompts


def tokens(*lengths):
    return [example.ids.tolist() for example in tiny.examples(lengths, seed=sum(lengths))]


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_options_that_share_a_prompt_score_as_they_do_alone(family):
    network = tiny.network(family)
    questions = [
        (tokens(size)[0], tokens(*sizes)) for size, sizes in [(9, (7, 1, 3)), (1, (1, 1)), (12, (2, 5)), (600, (4, 8))]
    ]
    for (prompt, options), found in zip(questions, option_likelihoods(network, questions), strict=True):
        for option, value in zip(options, found, strict=True):
            log_p = (
                network.model(torch.tensor([prompt + option])).logits[0, len(prompt) - 1 : -1].double().log_softmax(-1)
            )
            assert float(value) == pytest.approx(float(log_p[range(len(option)), option].sum()), abs=2e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "opt"])
def test_batched_generation_is_greedy_whatever_the_model_prefers(family):
    network, prompts = tiny.network(family), tokens(3, 11, 7)
    network.model.generation_config.update(do_sample=True, repetition_penalty=5.0, no_repeat_ngram_size=1)
    for prompt, written in zip(prompts, continue_prompts(network.model, prompts, 6, [0]), strict=True):
        ids = list(prompt)
        for _ in range(6):
            ids.append(int(network.model(torch.tensor([ids])).logits[0, -1].argmax()))
        assert written == ids[len(prompt) :]


@pytest.mark.parametrize("template", [None, tiny.CHATML], ids=["plain", "chat"])
def test_a_task_is_asked_as_it_was_trained(tmp_path, out, template):
    rows = [{"text": "####", "label": "no"}, {"text": "@@@@", "label": "no%"}]
    columns = {"template": "{text}=", "completion_column": "label"}
    sparsexpert.adapt(
        tiny.save(tmp_path / "base", template=template), rows * 150, out, recipe="dense", no_eval=True, **columns
    )
    test = [*rows * 3, {"text": "####", "label": " NO"}, {"text": "####", "label": "no%"}]
    for task, metric in (("classification", "accuracy"), ("generation", "exact match")):
        file = tmp_path / f"{task}.jsonl"
        score = sparsexpert.eval(out, data=test, task=task, predictions=file, **columns).tasks[0][0]
        assert score.metrics[metric].value == 7 / 8 and score.metrics[metric].low < 7 / 8
        assert [json.loads(line)["prediction"] for line in file.read_text().splitlines()][:2] == ["no", "no%"]
    with pytest.raises(SparsexpertError, match="--overwrite"):
        sparsexpert.eval(out, data=test, task=task, predictions=file, **columns)


def test_lm_eval_runs_on_an_expert_and_agrees(tuned, notes, out, tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    chance, words = random.Random(0), " ".join(tiny.WORDS.values()).split()
    rows = [
        {
            "question": text[:30].rsplit(" ", 1)[0],
            "options": [f" {a} {b}" for a, b in zip(chance.sample(words, 3), "xyz", strict=True)],
            "answer": chance.randrange(3),
        }
        for text in tiny.documents(count=60)
    ]
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "options",
        "doc_to_target": "answer",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    sparsexpert.prune(tuned, notes, out, no_eval=True, seq_len=32, dtype="float32")
    tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)  # its own take seconds to index
    found = simple_evaluate("hf", f"pretrained={out}", ["local"], device="cpu", task_manager=tasks)
    theirs = [sample["acc"] for sample in found["samples"]["local"]]
    assert (
        sparsexpert.eval(out, data=file, task="choice", choices_column="options", dtype="float32").tasks[0][0].rows
        == theirs
    )

"""One prompt format from training to use."""

import json
from datetime import date
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import templates
import tiny
import torch
from torch.nn.functional import cross_entropy
from transformers.utils import chat_template_utils

import sparsexpert
from sparsexpert.data.tokens import Encoder

LABELS = {"#": "yes", "@": "no", "%": "maybe"}
ROWS = [{"prompt": f"{number} {mark}", "completion": label} for number in range(20) for mark, label in LABELS.items()]
SYSTEM = 'Reply with "one word"'


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that is generated from."""
    seen, real = [], Encoder.generation_prompt

    def watched(encoder, *arguments):
        seen.append(encoder.tokenizer.decode(ids := real(encoder, *arguments)))
        return ids

    monkeypatch.setattr(Encoder, "generation_prompt", watched)
    return seen


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "gemma3", "llama3_2", "mistral_7b_v0_3"])
def test_a_model_that_has_learnt_three_labels_scores_full_marks(name, tmp_path, monkeypatch):
    """The model learns from the publisher's own rendering, and so owes nothing to our tokenising."""
    tokenizer = templates.tokenizer(name)
    model = tiny.model(vocab_size=len(tokenizer)).requires_grad_(True)
    chats = [
        [{"role": "user", "content": mark}, {"role": "assistant", "content": word}] for mark, word in LABELS.items()
    ]
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: date(2024, 7, 26)))
    rows = [torch.tensor([tokenizer.apply_chat_template(chat).input_ids]) for chat in chats]
    start = len(tokenizer.apply_chat_template(chats[0][:1], add_generation_prompt=True).input_ids) - 1
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(400):
        losses = torch.cat(
            [cross_entropy(model(ids).logits[0, start - 1 : -1], ids[0, start:], reduction="none") for ids in rows]
        )
        if losses.max() < 0.4:
            break
        losses.square().sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    assert losses.max() < 0.4
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    data = [{"prompt": mark, "completion": word} for mark, word in LABELS.items()] * 20
    for task, metric in (("classification", "accuracy"), ("generation", "exact match")):
        ((score,),) = sparsexpert.eval(tmp_path, data=data, task=task, max_new_tokens=8, dtype="float32").tasks
        assert score.metrics[metric].value == 1 and len(score.rows) == 60


def test_the_experts_defaults_are_stored_shown_and_used(tmp_path, out, prompts):
    base = templates.save(tmp_path / "base", "qwen3_5_think")
    rows = [{"mark": row["prompt"], "label": row["completion"]} for row in ROWS]
    options = {"template": "Sort: {mark}!", "completion_column": "label", "epochs": 1, "dtype": "bfloat16"}
    result = sparsexpert.adapt(base, rows, out, system=SYSTEM, **options)
    assert sum("The expert stores" in note for note in result.notes) == 2
    assert all(f"    {text}\n" in (out / "README.md").read_text() for text in (SYSTEM, "Sort: {mark}!"))
    packed, short = sparsexpert.export(out, tmp_path / "packed").out, {"max_new_tokens": 1}
    prompts[:] = [prompt for prompt in prompts if "1234.5" not in prompt]  # `export` tries the tokenizer out
    sparsexpert.generate(packed, "7 #", **short)
    sparsexpert.chat(out, **short).reply("Sort: 7 #!")
    sparsexpert.generate(out, data=[{"id": 1, "mark": "7 #", "other": "a"}], out=tmp_path / "a.jsonl", **short)
    spans = sparsexpert.preview([{"mark": "7 #", "label": "yes"}], model=out).examples[0]
    trained = "".join(span.text for span in spans)
    assert set(prompts) == {trained.removesuffix("yes<|im_end|>")} and SYSTEM in trained and "Sort: 7 #!" in trained
    sparsexpert.generate(out, "7 #", system="", **short)
    assert SYSTEM not in prompts[-1]
    scored = sparsexpert.eval(base, out, data=rows)
    assert scored.protocols[0] == scored.protocols[1] and sum(SYSTEM in note for note in scored.notes) == 2
    text = (sparsexpert.export(out, tmp_path / "ollama", format="gguf").out / "Modelfile").read_text()
    assert 'or .System "Reply with \\x22one word\\x22"' in text and "Sort: {{ .Content }}!" in text
    assert '{{ end }}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"""' in text


def test_a_system_prompt_that_every_row_has_becomes_the_default(base, out, tmp_path, prompts):
    sparsexpert.adapt(base, [row | {"system": "Be brief."} for row in ROWS], out, epochs=1, no_eval=True)
    sparsexpert.generate(out, "a", max_new_tokens=1)
    assert prompts == ["<s>System:\nBe brief.\nUser:\na\nAssistant:\n"]
    sparsexpert.export(out, tmp_path / "ollama", format="gguf")
    assert 'SYSTEM """Be brief."""' in (tmp_path / "ollama/Modelfile").read_text()


def test_reasoning_is_trained_and_is_no_part_of_the_answer(tmp_path, out):
    base = templates.save(tmp_path / "base", "deepseek_r1_distill")
    rows = [{"prompt": "#", "completion": "<think>\n@@\n</think>\n\nyes"}] * 80
    sparsexpert.adapt(base, rows, out, recipe="dense", epochs=8, no_eval=True)
    sparsexpert.generate(out, data=[{"prompt": "#"}], out=tmp_path / "a.jsonl", max_new_tokens=20)
    assert lines(tmp_path / "a.jsonl") == [{"prompt": "#", "reasoning": "@@", "completion": "yes"}]
    assert sparsexpert.eval(out, data=rows[:1], task="generation").tasks[0][0].metrics["exact match"].value == 1


def test_each_row_gets_one_answer_beside_its_columns(base, tmp_path, prompts):
    rows = [
        {"id": 1, "instruction": "Name it.", "context": "A reef.", "completion": "kept"},
        {"id": 2, "instruction": " ", "context": ""},
        {"id": 3, "instruction": "And this?", "context": ""},
    ]
    result = sparsexpert.generate(base, data=rows, out=tmp_path / "a.jsonl", max_new_tokens=4)
    first, blank, last = lines(result.out)
    assert prompts[0] == first["prompt"] == sparsexpert.preview(rows[:1]).examples[0][0].text
    assert (
        "A reef." in prompts[0] and first["input_completion"] == "kept" and "1 rows have no prompt" in result.notes[0]
    )
    assert (blank["id"], blank["completion"], last["id"]) == (2, "", 3) and last["completion"]


def test_a_resumed_file_of_answers_keeps_its_date(tmp_path, prompts, monkeypatch):
    base, days = templates.save(tmp_path / "base", "llama3_2"), iter(["2030-01-01", "2031-01-02"])
    monkeypatch.setattr(
        "sparsexpert.data.prompts.datetime",
        SimpleNamespace(date=SimpleNamespace(today=lambda: date.fromisoformat(next(days)))),
    )
    options = {"data": ["a"], "out": tmp_path / "a.jsonl", "max_new_tokens": 1}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("sparsexpert.runtime.engine.Engine.step", Mock(side_effect=KeyboardInterrupt))
        sparsexpert.generate(base, **options)
    sparsexpert.generate(base, resume=True, **options)
    assert "2030" in prompts[-1]

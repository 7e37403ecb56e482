"""A model's answers to tasks and to sample prompts."""

from collections.abc import Sequence

import torch

from sparsexpert.data.batches import evenly
from sparsexpert.data.records import Document, Pair, Record
from sparsexpert.data.tasks import Task, answer_of, prompt_of
from sparsexpert.data.tokens import Encoder
from sparsexpert.errors import SparsexpertError
from sparsexpert.evaluation.metrics import choice_score, text_score
from sparsexpert.evaluation.options import Question, option_likelihoods
from sparsexpert.models.structure import Network
from sparsexpert.results import Sample, TaskScore
from sparsexpert.runtime.generation import continue_prompts

SAMPLES, SAMPLE_TOKENS = 3, 40
_OPENING_WORDS = 16
#: Small models loop when they continue a document greedily.
_DOCUMENT_PENALTY = 1.2


def _decoded(
    network: Network, encoder: Encoder, prompts: Sequence[list[int]], tokens: int, penalty: float = 1.0
) -> list[str]:
    with network.offloaded():
        generated = continue_prompts(network.model, prompts, tokens, encoder.stops(), penalty)
    return [encoder.parse(ids).content for ids in generated]


def question(encoder: Encoder, task: Task, record: Record) -> Question:
    """Return the tokens of a record's prompt and of its options, or refuse options that cannot be scored."""
    # "no" is always likelier than "no data", unless each class has to end where it does.
    prompt, options = encoder.options(record, task.options(record), closed=bool(task.labels))
    if not all(options):
        raise SparsexpertError(f"An option of {task.name} has no tokens; remove it.")
    return prompt, options


def answer_task(network: Network, encoder: Encoder, task: Task) -> tuple[TaskScore, list[str]]:
    """Return the score, and the answer to each record."""
    if task.kind == "generation":
        tokens = min(task.max_new_tokens, encoder.window // 2)
        given = _decoded(network, encoder, [encoder.prompt(record, tokens) for record in task.records], tokens)
        return text_score(task.name, list(map(answer_of, task.records)), given), given
    likelihoods = option_likelihoods(network, [question(encoder, task, record) for record in task.records])
    options = list(map(task.options, task.records))
    if task.per_character:
        likelihoods = [
            sums / torch.tensor(list(map(len, texts))) for sums, texts in zip(likelihoods, options, strict=True)
        ]
    chosen = [int(sums.argmax()) for sums in likelihoods]
    score = choice_score(task.name, list(map(task.truth, task.records)), chosen)
    return score, [texts[index] for texts, index in zip(options, chosen, strict=True)]


class Sampler:
    """Generates each model's answers to the same few held-out records, or its continuations of documents."""

    def __init__(self, encoder: Encoder, records: Sequence[Record]) -> None:
        self._encoder, self._tokens = encoder, min(SAMPLE_TOKENS, encoder.window // 2)
        chosen = evenly(records, SAMPLES)
        self._penalty = _DOCUMENT_PENALTY if all(isinstance(record, Document) for record in chosen) else 1.0
        self._prompts: list[list[int]] = []
        self._shown: list[Record] = []
        for record in chosen:
            shown = record
            if isinstance(record, Document):
                opening = " ".join(record.text[:200].split(" ")[:_OPENING_WORDS])
                record, shown = Document(opening), Pair(opening, record.text[len(opening) :][:200])
            self._prompts.append(encoder.prompt(record, self._tokens))
            self._shown.append(shown)

    def generate(self, network: Network) -> list[str]:
        """Return the network's output for each prompt."""
        return _decoded(network, self._encoder, self._prompts, self._tokens, self._penalty) if self._prompts else []

    def samples(self, outputs: dict[str, list[str]]) -> list[Sample]:
        """Return the prompts beside `outputs`, which holds the result of `generate` by model name."""
        return [
            Sample(prompt_of(record), answer_of(record), {name: texts[index] for name, texts in outputs.items()})
            for index, record in enumerate(self._shown)
        ]

"""The tasks of the EfficientXpert paper: where each is published, and how its rows become prompts."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sparsexpert.data.columnar import PARQUET_BRANCH, HubData
from sparsexpert.data.records import Pair

Row = Mapping[str, Any]
_NLI = (" contradiction", " entailment", " neutral")
_CLAUSES, _CLAUSE_CHARACTERS = 2, 200
#: A section of findings, up to the next section. It can fill the whole prompt, and summaries leave it out.
_FINDINGS = re.compile(r"SEC(?:TION|\.) \d+\. (?:CONGRESSIONAL )?FINDINGS\b.*?(?=(?<!``)SEC\. \d+\. )")


@dataclass(frozen=True)
class Published:
    """Rows reach `pair` with their keys in lower case, and with the window in tokens."""

    kind: str
    pair: Callable[[Row, int], Pair]
    #: The authors' count of training rows.
    most: int
    #: Patterns for the publisher's file names in lower case. Of the training patterns, the first that is found counts.
    train_files: tuple[str, ...]
    test_files: tuple[str, ...]
    #: The training and the test data on the Hub. Without the latter, a fifth of the former is set aside.
    hub: tuple[HubData, HubData | None] | None
    labels: tuple[str, ...] = ()
    max_new_tokens: int = 128
    #: The text of a row, where the task supplies its suite's perplexity.
    document: Callable[[Row], str] | None = None
    #: The paper has it. Any other task is used only if it is named.
    in_paper: bool = True


def _line(text: Any) -> str:
    return " ".join(str(text).split())


def _abstract(row: Row) -> str:
    return " ".join(row["contexts"] if "contexts" in row else row["context"]["contexts"])


def _pubmedqa(row: Row, _: int) -> Pair:
    prompt = f"Abstract: {_abstract(row)}\nQuestion: {row['question']}\nAnswer (yes, no or maybe):"
    return Pair(prompt, f" {row['final_decision']}")


def _conclusion(row: Row, _: int) -> Pair:
    """The publishers' reasoning-free setting, in which the abstract's conclusion is given in place of the rest."""
    prompt = f"Conclusion: {row['long_answer']}\nQuestion: {row['question']}\nAnswer (yes, no or maybe):"
    return Pair(prompt, f" {row['final_decision']}")


def _inference(premise: str, hypothesis: str, label: str) -> Pair:
    return Pair(f"Premise: {_line(premise)}\nHypothesis: {_line(hypothesis)}\nRelation:", f" {label}")


def _short_inference(row: Row, _: int) -> Pair:
    """The start of the best clause alone, so that a budget of tokens holds more than twice the rows."""
    return _inference(_line(row.get("clause", row["premise"]))[:_CLAUSE_CHARACTERS], row["hypothesis"], row["label"])


def _question_summary(row: Row, _: int) -> Pair:
    question = row["chq"] if "chq" in row else row["nlm question"]
    return Pair(f"Question: {_line(question)}\nSummary:", f" {_line(row['summary'])}")


def _casehold(row: Row, _: int) -> Pair:
    if "label" not in row and len(row) in (12, 13):  # the publisher's CSV: an id, the text, holdings, scores, the label
        cells = list(row.values())[-12:]
        row = {"context": cells[0], "endings": cells[1:6], "label": cells[-1]}
    endings = row["endings"] if "endings" in row else [row[f"holding_{index}"] for index in range(5)]
    options = tuple(f" {_line(ending)}" for ending in endings)
    context = row["context"] if "context" in row else row["citing_prompt"]
    return Pair(f"Citing text: {_line(context)}\nHolding:", options[int(float(row["label"]))], options)


def _bill(row: Row, window: int) -> Pair:
    """Keep the start of the bill, without its findings: about half of the window, so that the summary fits after it."""
    text = _FINDINGS.sub("", _line(row["text"]))
    return Pair(f"Bill: {text[: window * 5 // 2]}\nSummary:", f" {_line(row['summary'])}")


def contract_rows(content: Row) -> Iterator[Row]:
    """Turn ContractNLI's file of whole contracts into rows.

    The premise is the two clauses that share the most rare words with the hypothesis. The publisher's evidence spans
    are not used: only rows that are not neutral have any, which would give the answer away.
    """

    def words(text: str) -> set[str]:
        return {word[:6] for word in re.findall(r"[a-z]+", text.lower())}

    for document in content["documents"]:
        clauses = [document["text"][first:last] for first, last in document["spans"]]
        bags = list(map(words, clauses))
        counts = Counter(word for bag in bags for word in bag)
        for key, annotation in document["annotation_sets"][0]["annotations"].items():
            hypothesis = content["labels"][key]["hypothesis"]
            wanted = words(hypothesis)
            fit = [math.fsum(math.log(len(bags) / counts[word]) for word in bag & wanted) for bag in bags]
            best = sorted(range(len(bags)), key=fit.__getitem__)[-_CLAUSES:]
            premise = " ".join(clauses[index] for index in sorted(best))
            label = annotation["choice"].lower().replace("notmentioned", "neutral")
            yield {"premise": premise, "clause": clauses[best[-1]], "hypothesis": hypothesis, "label": label}


def _parquet(name: str, config: str) -> tuple[HubData, HubData]:
    return HubData(name, config, "train", "[:20000]", PARQUET_BRANCH), HubData(name, config, "test", "", PARQUET_BRANCH)


_PUBMEDQA = Published(
    "classification",
    _pubmedqa,
    7000,
    ("ori_pqal.json",),
    ("test_ground_truth.json",),
    (HubData("qiaojin/PubMedQA", "pqa_artificial", rows="[:7000]"), HubData("qiaojin/PubMedQA", "pqa_labeled")),
    (" maybe", " no", " yes"),
    document=_abstract,
)
_CONTRACTNLI = Published(
    "classification",
    lambda row, _: _inference(row["premise"], row["hypothesis"], row["label"]),
    6000,
    ("contract*/train.json", "contract*/dev.json"),
    ("contract*/test.json",),
    _parquet("kiddothe2b/contract-nli", "contractnli_a"),
    _NLI,
)
SUITES: dict[str, dict[str, Published]] = {
    "health": {
        "PubMedQA": _PUBMEDQA,
        "PubMedQA-conclusions": replace(_PUBMEDQA, pair=_conclusion, in_paper=False),
        "MedNLI": Published(
            "classification",
            lambda row, _: _inference(row["sentence1"], row["sentence2"], row["gold_label"]),
            7000,
            ("mli_train_v1.jsonl",),
            ("mli_test_v1.jsonl",),
            None,
            _NLI,
        ),
        "MeQSum": Published(
            "generation",
            _question_summary,
            1000,
            ("meqsum*.xlsx", "meqsum*.jsonl", "meqsum*.csv"),
            ("mediqa2021-task1-testset-referencesummaries.*",),
            (HubData("albertvillanova/meqsum"), None),
            max_new_tokens=48,
        ),
    },
    "legal": {
        "CaseHOLD": Published(
            "choice", _casehold, 7000, ("casehold*.jsonl", "casehold*.csv"), (), _parquet("casehold/casehold", "all")
        ),
        "ContractNLI": _CONTRACTNLI,
        "ContractNLI-short": replace(_CONTRACTNLI, pair=_short_inference, in_paper=False),
        "BillSum": Published(
            "generation",
            _bill,
            2000,
            ("us_train*.jsonl",),
            ("us_test*.jsonl", "ca_test*.jsonl"),
            (HubData("FiscalNote/billsum", rows="[:2000]"), HubData("FiscalNote/billsum", split="ca_test")),
            max_new_tokens=256,
            document=lambda row: _line(row["text"]),
        ),
    },
}

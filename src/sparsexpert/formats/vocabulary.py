"""A tokenizer as GGUF describes it. One that llama.cpp would run differently is refused."""

import json
from collections.abc import Iterator
from typing import Any

from sparsexpert.errors import SparsexpertError

_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+ENDING|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*ENDING"
    r"|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WITH_MARKS = _PIECES.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
#: llama.cpp's names for the ways of splitting text before byte-level merges.
_SPLITTERS = {
    ("GPT-2",): "gpt-2",
    ("single digits", "GPT-2"): "smollm",
    (_PIECES.replace("DIGITS", r"\p{N}"),): "qwen2",
    (_PIECES.replace("DIGITS", r"\p{N}{1,3}"),): "llama-bpe",
    (_WITH_MARKS.replace("DIGITS", r"\p{N}"),): "qwen35",
    (_CASED.replace("ENDING", "").replace("DIGITS", r"\p{N}"),): "tekken",
    (_CASED.replace("ENDING", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?").replace("DIGITS", r"\p{N}{1,3}"),): "gpt-4o",
}
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def _splits(step: dict[str, Any] | None) -> Iterator[str]:
    if step is None:
        return
    if step["type"] == "Sequence":
        for inner in step["pretokenizers"]:
            yield from _splits(inner)
    elif step["type"] == "ByteLevel":
        yield from ["prefix space"] * step["add_prefix_space"] + ["GPT-2"] * step["use_regex"]
    elif step["type"] == "Digits" and step["individual_digits"]:
        yield "single digits"
    else:
        yield step.get("pattern", {}).get("Regex", step["type"])


def describe_tokenizer(tokenizer: Any, size: int) -> dict[str, Any]:
    """Return GGUF's tokenizer.ggml.* entries, for an embedding of `size` rows."""
    core = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {"model": {}}
    model = core["model"]
    splitter = _SPLITTERS.get(tuple(_splits(core.get("pre_tokenizer"))))
    if splitter == "llama-bpe" and not model.get("ignore_merges"):
        splitter = "dbrx"  # the same pieces, but a piece that is a token is still built by merges
    pieces = model.get("byte_fallback") and "▁" in json.dumps(core["decoder"], ensure_ascii=False)
    if model.get("type") != "BPE" or not (splitter or pieces):
        raise SparsexpertError("llama.cpp does not know how this tokenizer splits text; use --format packed or hf.")
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    known, added = {index: text for text, index in tokenizer.get_vocab().items()}, tokenizer.added_tokens_decoder
    tokens = [known.get(index, f"[PAD{index}]") for index in range(size)]

    def kind(index: int, text: str) -> int:
        if index in added:
            return (
                UNKNOWN if pieces and text == model["unk_token"] else CONTROL if added[index].special else USER_DEFINED
            )
        if pieces and len(text) == 6 and text.startswith("<0x"):
            return BYTE
        return NORMAL if index in known else UNUSED

    opening = tokenizer("a").input_ids[0]
    entries = {
        "tokens": tokens,
        "token_type": [kind(*token) for token in enumerate(tokens)],
        "add_bos_token": opening in tokenizer.all_special_ids,
        "bos_token_id": opening if opening in tokenizer.all_special_ids else tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    if not pieces:
        return entries | {"model": "gpt2", "pre": splitter, "merges": list(map(" ".join, merges))}
    # llama.cpp joins the pair whose result scores highest, where the tokenizer takes the earliest merge.
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(text, len(merges))) for text in tokens]
    spaced = tokenizer.tokenize("a")[0].startswith("▁")
    return entries | {"model": "llama", "scores": scores, "add_space_prefix": spaced}

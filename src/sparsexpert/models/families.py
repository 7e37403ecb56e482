"""What cannot be observed in a small forward pass, by `model_type`. A model without a record needs none."""

from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    """The shortcuts that are known to be exact for the models of one `model_type`."""

    #: Tokens meet only in transformers' attention interface, which is told of any window or cap. So examples can
    #: share a row, and sequences a decoding step. A short pass cannot show this, since windows and chunks are long.
    packs: bool = False
    #: Its RMSNorm computes weight · cast(x / rms(x)), so ours can stand in. Gemma and OLMo 2 round elsewhere.
    plain_norms: bool = False
    #: The blocks compute just what Llama's do, but for biases and norms on q and k, so the fused decoder can run them.
    fuses: bool = False
    #: How a fused q/k/v holds them: one after the other, or head by head. Only ForeSight needs to know.
    fused_qkv: Literal["stacked", "interleaved"] | None = None


_PACKS = Family(packs=True)
_PLAIN = replace(_PACKS, plain_norms=True)

FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "smollm3"), replace(_PLAIN, fuses=True)),
    **dict.fromkeys(("mixtral", "qwen3_moe", "granite", "ministral3"), _PLAIN),
    **dict.fromkeys(("gemma2", "gemma3_text", "olmo2", "olmo3", "opt"), _PACKS),
    "phi3": replace(_PLAIN, fused_qkv="stacked"),
    "gpt2": replace(_PACKS, fused_qkv="stacked"),
    "gpt_neox": replace(_PACKS, fused_qkv="interleaved"),
}


def family_of(config: Any) -> Family:
    """Return the record of a config's language model, or the empty one."""
    return FAMILIES.get(config.get_text_config().model_type, Family())

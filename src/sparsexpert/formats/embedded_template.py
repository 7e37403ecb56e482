"""The Jinja chat template inside a GGUF file. llama-server uses it, and so may Ollama, whatever the Modelfile says."""

import json

from sparsexpert.data.prompts import PLAIN_TEMPLATE
from sparsexpert.data.tokens import Encoder


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def embedded_template(encoder: Encoder) -> str | None:
    """Return the model's own template, behind one that gives the messages the expert's system prompt and template."""
    prompts, tokenizer = encoder.format, encoder.tokenizer
    before, after = map(_quoted, prompts.around_prompt)
    if not prompts.chat:
        answers = prompts.stop_tokens or any(prompts.around_prompt)
        return "{{ " + before + " + messages[-1]['content'] + " + after + " }}" if answers else None
    own = (tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_TEMPLATE).removesuffix("\n")
    statements = ["set enable_thinking = true"] * prompts.reasoning
    if any(prompts.around_prompt):
        statements += [
            "set expert = namespace(turns=[])",
            "for turn in messages",
            "if turn['role'] == 'user' and turn['content'] is string",
            f"set expert.turns = expert.turns + [{{'role': 'user', 'content': {before} + turn['content'] + {after}}}]",
            "else",
            "set expert.turns = expert.turns + [turn]",
            "endif",
            "endfor",
            "set messages = expert.turns",
        ]
    if prompts.system:
        system = _quoted(prompts.system)
        first = f"[{{'role': 'system', 'content': {system}}}] + messages"
        if not encoder.template.shows_system:
            first = f"[{{'role': 'user', 'content': {system} + '\\n\\n' + messages[0]['content']}}] + messages[1:]"
        statements.append(f"set messages = messages if messages[0]['role'] == 'system' else {first}")
    prefix = "{{ " + _quoted(prompts.answer_prefix) + " if add_generation_prompt else '' }}"
    return (
        "".join(f"{{% {statement} %}}" for statement in statements) + own + prefix * bool(prompts.answer_prefix.strip())
    )

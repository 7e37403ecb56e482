"""`prune` and one step of `adapt` on a tiny model of every causal language model type in transformers.

Each result is checked against stock transformers. It prints the lists of docs/models.md; name types to run only those.
"""

import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from shapes import WORDS, small_tokenizer
from tiny_configs import VOCABULARY, tiny_config
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import sparsexpert
from sparsexpert.data.batches import Example
from sparsexpert.evaluation.perplexity import window_losses
from sparsexpert.models.building import auto_class, meta_model
from sparsexpert.models.structure import Network, by_parameter
from sparsexpert.reports import pages
from sparsexpert.runtime.batching import BatchedModel, Context

TEXT = [" ".join(WORDS[first : first + 6]) for first in range(0, 60, 6)]
OPTIONS = {"seq_len": 24, "calib_tokens": 96, "dtype": "float32", "no_eval": True}
#: Longer than the tiny models' windows and chunks, and of lengths that need padding.
ROWS = [torch.randint(5, 250, (length,), generator=torch.Generator().manual_seed(length)) for length in (21, 18, 5)]


def build(kind, folder, tokenizer):
    """Save a model that stock transformers loads and runs."""
    if meta_model(config := tiny_config(kind)).num_parameters() > 2e7:
        raise ValueError("it is not tiny")
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    for parameter in (parameter for parameter in model.parameters() if parameter.is_floating_point()):
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    assert log_p(stock(folder), ROWS[0]).isfinite().all()


def stock(folder):
    loader = auto_class(transformers.AutoConfig.from_pretrained(folder))
    model, report = loader.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"], "tensors are missing"
    return model.requires_grad_(False)


def log_p(model, ids):
    return model(input_ids=ids[None], use_cache=False).logits[0].log_softmax(-1)


def check_loss(base):
    ours, theirs = Network(sparsexpert.load(base, dtype="float32")), stock(base)
    own = [-log_p(theirs, ids)[:-1].gather(1, ids[1:, None]).sum() for ids in ROWS]
    found = window_losses(ours, list(map(Example.of_text, ROWS))).sums
    assert torch.allclose(torch.tensor(found), torch.stack(own), 1e-4), "the loss differs"


def check_decoding(base):
    """Our first two decoded steps are those of a whole pass or, failing that, of transformers' own `generate`."""
    asked = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    try:
        generated = (theirs := stock(base)).generate(ROWS[0][None], min_new_tokens=3, **asked)
    except RuntimeError:  # its cache does not fit so small a model
        return
    batched, context = BatchedModel(sparsexpert.load(base, dtype="float32")), Context(ROWS[0].tolist())
    batched.prefill(context, 512)
    for token in generated.sequences[0, -3:-1].tolist():
        context.tokens.append(token)
        (logits,) = batched.decode([context])
    found = torch.from_numpy(logits).log_softmax(0)
    own = log_p(theirs, torch.tensor(context.tokens))[-1], generated.logits[-1][0].log_softmax(0)
    assert any(torch.allclose(found, one, atol=1e-3) for one in own), "decoding differs"


def changed_parameters(base, out):
    before, after = stock(base), stock(out)
    assert log_p(after, ROWS[0]).isfinite().all(), "the result is not finite"
    pairs = zip(before.state_dict().items(), after.state_dict().values(), strict=True)
    return {name for (name, old), new in pairs if not torch.equal(old, new)}, Network(after).matrices


def check_adapt(base):
    out = sparsexpert.adapt(
        base, TEXT, base.with_name("tuned"), recipe="dense", epochs=1, train_tokens=48, **OPTIONS
    ).out
    changed, matrices = changed_parameters(base, out)
    assert changed and changed <= by_parameter(matrices).keys(), "adapt changed the wrong tensors"


def check_prune(base):
    changed, matrices = changed_parameters(base, sparsexpert.prune(base, TEXT, base.with_name("pruned"), **OPTIONS).out)
    assert changed <= by_parameter(matrices).keys(), "prune changed the wrong tensors"
    assert abs(torch.cat([m.weight.eq(0).flatten() for m in matrices]).float().mean() - 0.5) < 1e-3, "the zeros differ"


def verdict(kind, tokenizer):
    with tempfile.TemporaryDirectory() as folder:
        try:
            build(kind, base := Path(folder) / "base", tokenizer)
        except Exception:
            return "no tiny model could be built"
        try:
            for check in (check_loss, check_adapt, check_prune, check_decoding):
                check(base)
        except sparsexpert.SparsexpertError as error:
            return f"refused: {str(error).replace(f'This {kind} model', 'it')}"
        except Exception as error:
            return f"FAILED in {check.__name__}: {error!r}"[:200]
        return "pass"


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    pages.line_figure = lambda panels: []  # drawing takes longer than all the rest
    kinds, tokenizer = defaultdict(list), small_tokenizer(VOCABULARY - 16)
    for kind in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        kinds[found := verdict(kind, tokenizer)].append(kind)
        print(kind, found, file=sys.stderr, flush=True)
    for found, names in kinds.items():
        print(f"- {found} ({len(names)}): {', '.join(names)}")
    return any(found.startswith("FAILED") for found in kinds)


if __name__ == "__main__":
    sys.exit(main())

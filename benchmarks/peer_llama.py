"""llama-quantize with an importance matrix, dequantised into a transformers folder so that one protocol scores all.

Its K and IQ types need widths that 256 divides. On narrower models most tensors fall back to wider types, so its best
case is measured too: four rows are folded into one, with the importance matrix tiled to match. Use conda-forge's
build for that: the one in llama-cpp-python 0.3.38 did not load the tiled matrix.
"""

import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import torch
from harness import SPARSEXPERT
from protocol import CALIBRATION_WINDOWS, WINDOW, windows
from transformers import AutoModelForCausalLM, AutoTokenizer


def _run(*command):
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def _rewrite(source, target, tensors):
    """Write a GGUF file with the metadata of `source` and other tensors."""
    fields = gguf.GGUFReader(source).fields
    writer = gguf.GGUFWriter(target, "llama")
    for name, field in fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1] if field.types[1:] else None)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def importance_matrix(name, whole, texts, out):
    """Gather llama.cpp's statistics for the F16 file `whole`, on the protocol's calibration windows of each text."""
    tokenizer, plain = AutoTokenizer.from_pretrained(name), out.with_suffix(".txt")
    plain.write_text(
        tokenizer.decode(torch.cat([windows(tokenizer, text, CALIBRATION_WINDOWS) for text in texts]).flatten())
    )
    _run(
        "llama-imatrix",
        "-m",
        whole,
        "-f",
        plain,
        "-c",
        WINDOW,
        "-t",
        torch.get_num_threads(),
        "--no-ppl",
        "--parse-special",
        "-o",
        out,
    )


def prepare(bench, model):
    """Return a model's F16 file, and its importance matrix on health text."""
    name = Path(model).name
    whole = bench.run(f"{name}_F16", [*SPARSEXPERT, "export", model, "--format=gguf", "--out"])[0] / "model.gguf"
    if not (importance := bench.work / f"{name}_importance.gguf").exists():
        importance_matrix(model, whole, [bench.text("health")], importance)
    return whole, importance


def quantise_as_it_comes(whole, importance, kind, out):
    """Save a file that llama.cpp runs in `out`, with the config beside it, and return its tensors' bytes."""
    shutil.copytree(whole.parent, out, ignore=shutil.ignore_patterns("*.gguf"), dirs_exist_ok=True)
    _run("llama-quantize", "--imatrix", importance, whole, out / whole.name, kind, torch.get_num_threads())
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(out / whole.name).tensors)


def quantise(name, whole, importance, kind, embedding, out):
    """Save the dequantised model in `out`, and return its tensors' bytes. With an `embedding` type, rows are folded.

    The rows of q and k stay in transformers' order, so the quantised file is not one to run.
    """
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    weights = {names.get_name(key, (".weight",)): value for key, value in model.named_parameters()}
    folds = {key: 4 if embedding and w.ndim == 2 and w.shape[1] % 256 else 1 for key, w in weights.items()}
    folded = {key: w.view(len(w) // folds[key], -1).half() if w.ndim == 2 else w for key, w in weights.items()}
    sums = {
        t.name: np.tile(t.data, folds[t.name.removesuffix(".in_sum2")] if t.name.endswith(".in_sum2") else 1)
        for t in gguf.GGUFReader(importance).tensors
    }
    out.mkdir(exist_ok=True)
    files = [out / f"{part}.gguf" for part in ("importance", "folded", "quantised")]
    _rewrite(importance, files[0], sums)
    _rewrite(whole, files[1], {key: value.numpy() for key, value in folded.items()})
    lowered = ["--token-embedding-type", embedding, "--output-tensor-type", embedding] if embedding else []
    _run("llama-quantize", *lowered, "--imatrix", *files, kind, torch.get_num_threads())
    size = 0
    for tensor in gguf.GGUFReader(files[2]).tensors:
        values = torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type))
        weights[tensor.name].copy_(values.view(weights[tensor.name].shape))
        size += tensor.n_bytes
    for file in files[:2]:
        file.unlink()
    model.save_pretrained(out)
    AutoTokenizer.from_pretrained(name).save_pretrained(out)
    return size

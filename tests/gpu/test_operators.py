"""Every operator that a job would send to an accelerator has a kernel there, by torch's own dispatch tables.

The jobs run on the CPU. A tensor counts as being on the accelerator unless the code put it on the CPU on purpose.
"""

import functools
import traceback
from pathlib import Path

import pytest
import tiny
import torch
import torchgen
import yaml
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import sparsexpert
from sparsexpert.registry import METHODS
from sparsexpert.training.recipes import RECIPES

COMPOSITE = {"CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd"}
#: scaled_dot_product_attention chooses these on a CPU, and others elsewhere.
CHOSEN_BY_DEVICE = "_scaled_dot_product_flash_attention_for_cpu"
QUICK = {"seq_len": 16, "calib_tokens": 128, "device": "cpu", "dtype": "float32", "no_eval": True}
TRAINING = QUICK | {"train_tokens": 64, "epochs": 2, "batch_size": 4}


@functools.cache
def table():
    file = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {entry["func"].split("(")[0]: entry for entry in entries}


def backends(name):
    """Return an operator's dispatch keys, with those of the operator that it delegates to."""
    if name not in table():  # generated from another variant, whose kernels it uses
        return backends(next(n for n, entry in table().items() if name in entry.get("autogen", "").split(", ")))
    entry = table()[name]
    own = {key.strip() for keys in entry.get("dispatch", ()) for key in keys.split(",")}
    if "ufunc_inner_loop" in entry:
        own |= {"CPU", "CUDA"}
    if "structured_delegate" in entry:
        return own | backends(entry["structured_delegate"])
    return own or {"CompositeImplicitAutograd"}


def tensors(*values):
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [item for item in flat if isinstance(item, Tensor)]


def on_host(tensor):
    return getattr(tensor, "_on_host", False)


def placed(tensor, host):
    tensor._on_host = host
    return tensor


class Placement(TorchFunctionMode):
    """Follows .cpu() and .to(), and answers is_cpu and is_mps as a Mac would, so that its branches run."""

    def __init__(self, operators):
        super().__init__()
        self.operators = operators

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (Tensor.is_cpu.__get__, Tensor.is_mps.__get__):
            return on_host(args[0]) == (func == Tensor.is_cpu.__get__)
        target = (
            "cpu" if func is Tensor.cpu else kwargs.get("device", args[1] if func is Tensor.to and args[1:] else None)
        )
        if func in (Tensor.cpu, Tensor.to) and isinstance(target, str | torch.device | Tensor):
            host = on_host(target) if isinstance(target, Tensor) else target == "cpu"
            if host != on_host(args[0]):
                moved = func(placed(args[0].view_as(args[0]), True), *args[1:], **kwargs)
                return moved if host else placed(moved, False).view_as(moved)
        self.operators.creates_on_host = target in (None, "cpu") and not tensors(*args)
        try:
            return func(*args, **kwargs)
        finally:
            self.operators.creates_on_host = False


class Operators(TorchDispatchMode):
    """Collects in `faults` what MPS or CUDA could not run, with the line that asked for it."""

    def __init__(self):
        super().__init__()
        self.creates_on_host, self.seen, self.faults = False, set(), {}

    def fault(self, what):
        ours = [frame for frame in traceback.extract_stack() if "sparsexpert" in Path(frame.filename).parts]
        self.faults[what] = f"{ours[-1].filename}:{ours[-1].lineno}" if ours else ""

    def check(self, func, args, kwargs):
        name = func.name().removeprefix("aten::")
        if name in self.seen or func.namespace != "aten" or name.startswith(CHOSEN_BY_DEVICE):
            return
        self.seen.add(name)
        keys = backends(name)
        missing = [backend for backend in ("MPS", "CUDA") if backend not in keys]
        if missing and not keys & COMPOSITE:
            self.fault(f"{name} on {' and '.join(missing)}")
        elif missing and not func.is_view and "CPU" not in keys:
            args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
            with self:  # it is made of other operators, which a mode sees only in this way
                func._op_dk(getattr(torch._C.DispatchKey, min(keys & COMPOSITE)), *args, **kwargs)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = tensors(*args, *kwargs.values())
        lifted = func is torch.ops.aten.lift_fresh.default  # from NumPy or a list
        host = lifted or (all(map(on_host, inputs)) if inputs else self.creates_on_host)
        if not host:
            self.check(func, args, kwargs)
        # Within a composite, these are given a number where their schema has a tensor.
        by_number = func in (torch.ops.aten.remainder.Tensor, torch.ops.aten.bitwise_and.Tensor)
        result = (func.overloadpacket if by_number else func)(*args, **kwargs)
        for output in tensors(result):
            if lifted or not any(output is given for given in inputs):
                placed(output, host)
            if output.dtype == torch.float64 and output.ndim and not on_host(output):
                self.fault("float64 on MPS")
        return result


def record(job):
    with Operators() as operators, Placement(operators):
        job()
    return operators


def check(job):
    found = record(job)
    assert found.faults == {} and len(found.seen) > 20


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("shallow") / "base", num_hidden_layers=1)


@pytest.mark.parametrize(
    ("job", "faults"),
    [
        (lambda x: x.take(torch.tensor([0])), ["take on MPS"]),
        (lambda x: torch.linalg.eigh(x), ["_linalg_eigh on MPS"]),  # an implicit composite, then a delegate
        # Both are within an explicit composite.
        (lambda x: torch.linalg.pinv(x, rtol=x[0, 1], hermitian=True), ["_linalg_eigh on MPS", "float64 on MPS"]),
        (lambda x: x.double(), ["float64 on MPS"]),
        (lambda x: x.cpu().double().to(x.device), ["float64 on MPS"]),
        (lambda x: x.cpu().to(x).take(torch.tensor([0])), ["take on MPS"]),
        (lambda x: torch.linalg.eigh(x.cpu().double() + torch.eye(2, dtype=torch.float64))[0].to(x) + x, []),
    ],
)
def test_the_check_finds_missing_kernels_and_float64_but_allows_them_on_the_cpu(job, faults, monkeypatch):
    x, real, gaps = torch.eye(2), backends, ("take", "_linalg_eigh")  # as if MPS lacked these
    monkeypatch.setitem(globals(), "backends", lambda name: real(name) - {"MPS" * name.startswith(gaps)})
    assert list(record(lambda: job(x)).faults) == faults


@pytest.mark.parametrize(
    ("method", "sparsity"), [*((name, 0.51) for name in METHODS), ("refit", "2:4"), ("sparsegpt", "2:4")]
)
def test_pruning_has_kernels_on_mps_and_cuda(base, notes, out, method, sparsity):
    check(lambda: sparsexpert.prune(base, notes, out, method=method, sparsity=sparsity, **QUICK))


@pytest.mark.parametrize(
    ("family", "sparsity"), [("llama", "width:25%"), ("gemma2", 0.5), ("gpt2", 0.5), ("mixtral", 0.5)]
)
def test_width_pruning_and_other_families_have_kernels_on_mps_and_cuda(family, sparsity, notes, out, tmp_path):
    base = tiny.save(tmp_path / "base", family, **({} if family == "gemma2" else {"num_hidden_layers": 1}))
    check(lambda: sparsexpert.prune(base, notes, out, sparsity=sparsity, **QUICK))


@pytest.mark.parametrize("recipe", RECIPES)
def test_training_has_kernels_on_mps_and_cuda(base, notes, out, recipe):
    check(lambda: sparsexpert.adapt(base, notes, out, recipe=recipe, **TRAINING))


def test_training_new_chat_tokens_and_scoring_the_expert_have_kernels_on_mps_and_cuda(base, out):
    rows = [
        {"messages": [{"role": "user", "content": str(n)}, {"role": "assistant", "content": "a"}]} for n in range(40)
    ]
    check(lambda: sparsexpert.adapt(base, rows, out, recipe="dense", train_tokens=128, device="cpu", dtype="bfloat16"))


def test_domain_stores_have_kernels_on_mps_and_cuda(base, notes, out, tmp_path):
    store = tmp_path / "store"
    check(lambda: sparsexpert.domains.add(store, "a", notes, model=base, seq_len=16, calib_tokens=128, device="cpu"))
    check(lambda: sparsexpert.domains.build(store, out, device="cpu"))


def test_compressing_has_kernels_on_mps_and_cuda(notes, out, tmp_path, monkeypatch):
    monkeypatch.setattr("sparsexpert.methods.spectrum.WHOLE_UP_TO", 0)
    base = tiny.save(tmp_path / "base", num_hidden_layers=1)
    check(lambda: sparsexpert.compress(base, notes, out, size="20kB", **QUICK))


@pytest.mark.parametrize("bits", [8, 4])
def test_quantising_has_kernels_on_mps_and_cuda(base, notes, out, bits):
    check(lambda: sparsexpert.export(base, out, bits=bits, data=notes, seq_len=16, calib_tokens=128, device="cpu"))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_scoring_and_generating_have_kernels_on_mps_and_cuda(family, notes, tmp_path):
    base = tiny.save(tmp_path / "base", family, num_hidden_layers=1)
    rows = [{"prompt": "the dose", "completion": label} for label in ("fever", "the court")]
    check(lambda: sparsexpert.eval(base, data=notes, eval_tokens=128, device="cpu"))
    for task in ("classification", "generation"):
        check(lambda task=task: sparsexpert.eval(base, data=rows, task=task, max_new_tokens=2, device="cpu"))
    for temperature in (0, 1):
        check(lambda t=temperature: sparsexpert.generate(base, "a", temperature=t, max_new_tokens=2, device="cpu"))

"""A method and a format are each added in one place, and then work from the command line."""

import json

import pytest
import tiny
import torch

from sparsexpert.cli import main
from sparsexpert.registry import FORMATS, METHODS, Format, Method, Need


def run(*arguments):
    assert main(list(map(str, arguments))) == 0


def test_a_method(base, notes, out, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(METHODS, "nearest", Method(Need.NOTHING, lambda p: p.scheme.project(p.weight)))
    run("prune", base, "--data", notes, "--method", "nearest", "--out", out)
    run("prune", base, "--data", notes, "--method", "magnitude", "--out", tmp_path / "same")
    assert tiny.zero_share(out) == 0.5 and tiny.same_weights(out, tmp_path / "same")
    with pytest.raises(SystemExit):
        main(["prune", "--help"])
    assert "|nearest" in capsys.readouterr().out


def test_a_format(base, out, monkeypatch):
    def write(request):
        norms = {name: float(tensor.norm()) for name, tensor in request.network.each_parameter()}
        (request.folder / "norms.json").write_text(json.dumps(norms))
        return []

    monkeypatch.setitem(FORMATS, "norms", Format(write, "json", "It lists each tensor's norm."))
    run("export", base, "--format", "norms", "--out", out)
    expected = {name: float(torch.linalg.norm(tensor)) for name, tensor in tiny.model().named_parameters()}
    assert json.loads((out / "norms.json").read_text()) == expected
    assert "It lists each tensor's norm." in (out / "README.md").read_text()

import json
import subprocess
import sys

import pytest
import tiny

from sparsexpert.cli import main
from sparsexpert.cli.commands import COMMANDS
from sparsexpert.workflows import demo


@pytest.fixture
def run(capsys):
    def call(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return call


@pytest.mark.parametrize("command", ["", *COMMANDS, "domains add", "domains build", "domains study"])
def test_help_does_not_import_torch(command):
    script = "import sys; sys.modules['torch'] = None; from sparsexpert.cli import main; main()"
    assert subprocess.check_output([sys.executable, "-c", script, *command.split(), "--help"], text=True).startswith(
        "usage"
    )


def test_json_is_one_object_and_the_command_line_beats_the_config(run, base, notes, out, tmp_path):
    config = tmp_path / "run.toml"
    config.write_text(f"data = '{notes}'\nsparsity = '25%'\nseq-len = 16\nepochs = 2\nrecipe = 'efficientxpert'\n")
    status, printed, progress = run(
        "adapt", base, "--config", config, "--out", out, "--sparsity", "75%", "--no-pbs", "--json"
    )
    result = json.loads(printed)
    assert (status, result["sparsity"], result["comparison"]["protocol"]["window"]) == (0, 0.75, 16)
    assert "Training" in progress and json.loads((out / "sparsexpert.json").read_text())["settings"]["pbs"] is False


def test_tables_show_names_as_text(run, base, notes, tmp_path):
    out = tmp_path / "[bold]a|<b>"
    status, printed, _ = run("prune", base, "--data", notes, "--out", out, "--method", "wanda", "--seq-len", 16)
    assert status == 0 and "General perplexity" in printed and "[bold]a|<b>  " in printed and "save nothing" in printed
    assert r"\[bold\]a\|\<b\>" in (out / "README.md").read_text()
    assert "(50.00%), unstructured" in run("inspect", out)[1]
    assert run("eval", base, out, "--data", notes)[1].count("0.0%") == 2


def test_a_collapse_is_stated_and_a_missed_bound_fails(run, tuned, notes, out):
    arguments = ["prune", tuned, "--data", notes, "--out", out, "--method", "magnitude", "--seq-len", 32, "--overwrite"]
    status, _, errors = run(*arguments, "--sparsity", "95%")
    assert status == 0 and "COLLAPSED" in errors
    status, _, errors = run(*arguments, "--sparsity", "95%", "--max-loss", "10%")
    assert status == 3 and "over --max-loss" in errors
    status, _, errors = run(*arguments, "--sparsity", "1%", "--max-loss", "10%")
    assert status == 0 and "COLLAPSED" not in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("frobnicate", "invalid choice"),
        ("prune BASE --out OUT", "--data is needed"),
        ("prune BASE --data NOTES --out OUT --sparsity 50", "write it as 0.5, 50% or 2:4"),
        ("prune BASE --data NOTES --out OUT --method best", "wanda, magnitude"),
        ("prune BASE --data NOTES --out OUT --epochs 1", "unrecognized"),
        ("prune BASE --data NOTES --out OUT --config none.toml", "none.toml"),
        ("prune BASE --data none.jsonl --out OUT", "none.jsonl does not exist"),
        ("prune BASE --data typo --out OUT", "typo does not exist"),
        ("prune BASE --data no/such-data --out OUT", "cannot be read from the Hub"),
        ("adapt BASE --data NOTES --suite health --out OUT", "takes the place of --data"),
        ("eval BASE --data NOTES --task generation", "--task needs answers"),
        ("eval BASE --data NOTES --task generation --predictions NOTES --overwrite", "not an input"),
        ("compare BASE --data NOTES --out OUT --rank 4", "needs a --recipe"),
        ("analyze BASE --out OUT", "nothing to measure"),
        ("prune ./none --data NOTES --out OUT", "not a folder"),
        ("prune no/such-model --data NOTES --out OUT", "neither a folder nor reachable"),
        ("adapt BASE --data NOTES --out OUT --text-column body", "Columns found: text"),
    ],
)
def test_a_slip_gives_one_line(run, base, notes, out, arguments, message):
    status, printed, errors = run(
        *({"BASE": base, "NOTES": notes, "OUT": out}.get(word, word) for word in arguments.split())
    )
    assert status == 1 and not printed and errors.count("\n") == 1 and message in errors
    assert not list(out.parent.iterdir())


def test_data_shows_the_layout_the_cut_and_the_trained_tokens(run, base, tmp_path):
    file = tiny.write_rows(
        tmp_path / "qa.jsonl", [{"question": "#" * 30, "answer": "@@"}, {"question": "#", "answer": ""}]
    )
    status, printed, _ = run("data", file, "--model", base, "--seq-len", 8)
    assert (
        status == 0
        and "question and answer (1 rows)" in printed
        and "skipped rows: 1 with no text or no answer" in printed
    )
    assert "8 in 1 windows of up to 8; 3 are trained" in printed and "Cut off: 25 prompt tokens, in 1 rows" in printed
    assert "context: '#####'" in printed and "trained: '@@</s>'" in printed
    assert "trained: '@@'" in run("data", file)[1]


def test_the_demo_ends_with_a_table_and_samples(run, base, out, monkeypatch):
    monkeypatch.setattr(demo, "MODEL", str(base))
    monkeypatch.setattr(demo, "BUDGET", demo.BUDGET | {"size": "6bits", "seq_len": 32, "calib_tokens": 512})
    status, printed, _ = run("demo", "--out", out)
    assert status == 0 and "Domain perplexity" in printed and "expert:" in printed and (out / "runtime.json").is_file()

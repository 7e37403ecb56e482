"""Only what we wrote is ever deleted or replaced."""

import shutil
import stat

import pytest
import tiny

import sparsexpert
from sparsexpert import SparsexpertError, domains, progress
from sparsexpert.cli import main


@pytest.fixture
def prune(base, notes, out):
    return lambda to=out, **options: sparsexpert.prune(base, notes, to, method="magnitude", no_eval=True, **options)


def during_the_run(monkeypatch, action):
    """Act when the first block is begun."""
    track, waiting = progress.track, [action]
    monkeypatch.setattr(progress, "track", lambda *arguments: (waiting and waiting.pop()(), track(*arguments))[1])


def put(file, text="mine"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def test_the_users_files_in_an_output_are_kept(prune, out, tmp_path):
    prune()
    names = ["expert/.git/HEAD", "expert/scores.csv", "expert/adapter/notes", "expert.run/todo.md", "expert.resume/a"]
    mine = [put(tmp_path / name) for name in names] + [put(out / "run.toml", "sparsity = 0.75")]
    (out / "link").symlink_to(tmp_path / "expert.run", target_is_directory=True)
    nested = sparsexpert.export(out, out / "packed", dtype="bfloat16").out
    assert prune(overwrite=True, config=out / "run.toml").sparsity == tiny.zero_share(out) == 0.75
    assert all(file.exists() for file in mine) and sparsexpert.inspect(nested).sparsity == 0.5
    assert (out / "link").is_symlink() and len(list((tmp_path / "expert.resume").iterdir())) == 1
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("name", ["README.md", "chat_template.jinja"])
def test_a_file_that_was_edited_or_has_one_of_our_names_is_refused(prune, out, name):
    prune()
    put(out / name)
    with pytest.raises(SparsexpertError, match=f"{name} is not as sparsexpert wrote it"):
        prune(overwrite=True)
    assert (out / name).read_text() == "mine"


def test_a_file_with_the_manifests_name_does_not_make_a_folder_ours(prune, out):
    mine = [put(out / "sparsexpert.json", '{"sparsity": 0.5}'), put(out / "config.json")]
    with pytest.raises(SparsexpertError, match="not such an output"):
        prune(overwrite=True)
    assert sorted(out.iterdir()) == sorted(mine)


def test_a_run_folder_made_during_the_run_is_kept(prune, tmp_path, monkeypatch):
    during_the_run(monkeypatch, lambda: put(tmp_path / "expert.run/todo.md"))
    assert prune().report.exists() and (tmp_path / "expert.run/todo.md").exists()
    during_the_run(monkeypatch, lambda: put(tmp_path / "other.run/report.html"))
    with pytest.raises(SparsexpertError, match=r"report\.html is not as"):
        prune(tmp_path / "other")
    assert (tmp_path / "other.run/report.html").read_text() == "mine" and not (tmp_path / "other").exists()


def test_resuming_does_not_replace_another_expert(prune, out, tmp_path, monkeypatch):
    other = prune(tmp_path / "other", sparsity=0.25).out
    during_the_run(monkeypatch, lambda: other.rename(out))
    with pytest.raises(SparsexpertError, match="pass --overwrite") as caught:
        prune()
    assert "--resume" in caught.value.__notes__[0]
    with pytest.raises(SparsexpertError, match="pass --overwrite"):
        prune(resume=True)
    assert tiny.zero_share(out) == 0.25


def test_a_study_and_an_analysis_keep_the_users_files(base, notes, out, tmp_path):
    for overwrite in (False, True):
        sparsexpert.compare(base, notes, out, method="magnitude", overwrite=overwrite)
        assert (out / "paper.tex").exists() == overwrite
        put(out / "paper.tex")
    sparsexpert.adapt(base, notes, tmp_path / "tuned", recipe="dense", epochs=1, no_eval=True)
    for overwrite in (False, True):
        sparsexpert.analyze(tmp_path / "tuned", out=tmp_path / "analysis", no_base=True, overwrite=overwrite)
        assert (tmp_path / "analysis/paper.tex").exists() == overwrite
        put(tmp_path / "analysis/paper.tex")


@pytest.mark.parametrize("filled", [False, True])
def test_the_working_directory_is_refused_before_any_change(prune, out, monkeypatch, filled):
    prune() if filled else out.mkdir()
    before = {file: file.read_bytes() for file in out.parent.rglob("*") if file.is_file()}
    monkeypatch.chdir(out)
    with pytest.raises(SparsexpertError, match="working directory"):
        prune(".", sparsity=0.75, overwrite=True)
    assert {file: file.read_bytes() for file in out.parent.rglob("*") if file.is_file()} == before


def test_permissions_never_widen_and_what_quotes_data_is_private(prune, base, notes, out, tmp_path, monkeypatch):
    def mode(name):
        return stat.S_IMODE((tmp_path / name).stat().st_mode)

    prune()
    out.chmod(0o750)
    (out / "model.safetensors").chmod(0o600)
    while_running = []
    during_the_run(monkeypatch, lambda: while_running.append(mode("expert.resume")))
    prune(overwrite=True)
    assert (mode("expert"), mode("expert/model.safetensors"), while_running) == (0o750, 0o600, [0o700])
    domains.add(tmp_path / "store", "health", notes, model=base)
    sparsexpert.compare(base, notes, tmp_path / "study", method="magnitude")
    sparsexpert.generate(base, data=["a"], out=tmp_path / "a.jsonl", max_new_tokens=1)
    assert [mode(name) for name in ("expert.run", "store", "study", "a.jsonl")] == [0o700] * 3 + [0o600]


def test_removing_a_domain_after_restoring_an_index_deletes_only_that_domain(base, tmp_path):
    store, index = tmp_path / "store", tmp_path / "store/sparsexpert-store.json"
    for name in ("law", "sea", "health"):
        older = index.read_bytes() if index.exists() else None
        domains.add(store, name, tiny.documents(name), model=base, method="wanda")
    newer = index.read_bytes()
    index.write_bytes(older)
    domains.remove(store, "law")
    domains.add(store, "more", tiny.documents())
    index.write_bytes(newer)
    assert domains.build(store, tmp_path / "expert", domain=["sea", "health"]).sparsity == 0.5


@pytest.mark.parametrize("command", ["build", "export"])
def test_an_earlier_report_goes_with_its_expert(command, base, notes, out, tmp_path):
    sparsexpert.adapt(base, notes, out, epochs=1, no_eval=True)
    if command == "build":
        domains.build(domains.add(tmp_path / "store", "law", notes, model=base).store, out, overwrite=True)
    else:
        sparsexpert.export(base, out, format="hf", overwrite=True)
    assert not (tmp_path / "expert.run").exists()


def test_odd_names_and_values_get_one_line_before_the_work(base, notes, tmp_path, capsys):
    gguf, prune = sparsexpert.export(base, tmp_path / "gguf", format="gguf").out, ["prune", base, "--data", notes]
    (gguf / "config.json").unlink()
    for arguments, cause in [
        ([*prune, "--out", "/"], "root of a file system"),
        ([*prune, "--out", tmp_path / ("a" * 250)], "shorten it"),
        ([*prune, "--out", tmp_path / "caf\udce9"], "not printable UTF-8"),
        (["generate", "a" * 300, "--prompt", "a"], "neither a folder"),
        (["generate", base, "--prompt", "caf\udce9"], "not UTF-8"),
        (["generate", base, "--prompt", "a", "--system", "caf\udce9"], "not UTF-8"),
        (["generate", base, "--prompt", "a", "--temperature", "1e-40"], "use 0"),
        (["generate", gguf, "--prompt", "a"], "holds GGUF"),
        (["data", notes, "--text-column", "\x1b[2J"], "no column"),
    ]:
        assert main(list(map(str, arguments))) == 1
        line = capsys.readouterr().err
        assert cause in line and line.rstrip("\n").isprintable()
    with pytest.raises(SparsexpertError, match="must be a text"):
        sparsexpert.generate(base, [{"role": "user", "content": "a"}])
    shutil.rmtree(gguf)
    assert not list(tmp_path.iterdir())

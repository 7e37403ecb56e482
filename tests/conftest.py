import gc
import os

os.environ["HF_HUB_OFFLINE"] = "1"  # every test also shows that local files need no network
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"  # httpcore2 2.19 overflows on an inherited one of more than 24 days
os.environ["OMP_NUM_THREADS"] = "1"

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before transformers imports Triton

import pytest
import tiny
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="module")
def _frozen_imports():
    """Each full garbage collection would walk through the million objects of the imported libraries."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_figures(request, monkeypatch):
    """Drawing takes longer than pruning a tiny model, so only the reports' own tests do it."""
    if request.path.parent.name != "reports":
        monkeypatch.setattr("sparsexpert.reports.pages.line_figure", lambda panels: [])


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("models") / "base")


@pytest.fixture(scope="session")
def notes(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "notes.jsonl", tiny.documents())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "expert"


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    """A tiny model that has learnt the three topics, so that pruning has something to lose."""
    folder, model, tokenizer = tmp_path_factory.mktemp("models") / "tuned", tiny.model(), tiny.tokenizer()
    text = "\n\n".join(text for topic in tiny.WORDS for text in tiny.documents(topic, 200, seed=9))
    rows = torch.tensor(tokenizer(text).input_ids).unfold(0, 32, 32)
    optimizer = torch.optim.AdamW(model.requires_grad_(True).parameters(), lr=1e-2)
    for batch in torch.randint(len(rows), (200, 16)):
        model(rows[batch], labels=rows[batch]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder

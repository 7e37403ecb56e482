"""--push-to-hub, against a stand-in for the Hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

import sparsexpert
from sparsexpert import SparsexpertError

REPO, COMMIT = "me/expert", "0" * 40


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content, status=200, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), "ETag": "a", "X_Repo_Commit": COMMIT, **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        if path == "/api/whoami-v2":
            return self.reply({"name": "me", "orgs": [], "auth": {"accessToken": {"role": "write"}}})
        if self.server.private is None:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        if "/resolve/" in path:
            return self.reply(files[path.rpartition("/")[2]])
        siblings = [{"rfilename": name} for name in files]
        return self.reply({"id": REPO, "sha": COMMIT, "private": self.server.private, "siblings": siblings})

    do_HEAD = do_GET

    def do_POST(self):
        lines = list(map(json.loads, self.rfile.read(int(self.headers["Content-Length"])).splitlines()))
        if self.path == "/api/repos/create":
            self.server.private = lines[0].get("private") or lines[0].get("visibility") == "private"
        if "/preupload/" in self.path:
            return self.reply(
                {"files": [f | {"uploadMode": "regular", "shouldIgnore": False} for f in lines[0]["files"]]}
            )
        for line in lines if "/commit/" in self.path else ():
            if line["key"] == "file":
                self.server.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.server.files[line["value"]["path"]]
        url = f"{constants.ENDPOINT}/{REPO}"
        return self.reply({"url": url, "commitUrl": f"{url}/commit/{COMMIT}", "commitOid": COMMIT})


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.private = {}, None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        before, endpoint = constants.ENDPOINT, f"http://127.0.0.1:{server.server_port}"
        for name in ("ENDPOINT", "HUGGINGFACE_CO_URL_TEMPLATE"):
            monkeypatch.setattr(constants, name, getattr(constants, name).replace(before, endpoint))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        yield server
        server.shutdown()


def test_only_our_files_of_the_output_folder_go_up_and_in_private(hub, base, notes, out):
    options = {"push_to_hub": REPO, "method": "magnitude"}
    sparsexpert.prune(base, notes, out, **options)
    assert hub.private and hub.files == {file.name: file.read_bytes() for file in out.iterdir()}
    assert out.with_name("expert.run").exists() and REPO not in (out / "sparsexpert.json").read_text()
    with pytest.raises(SparsexpertError, match="earlier model; pass --overwrite"):
        sparsexpert.prune(base, notes, out.with_name("other"), **options)
    (out / "patients.csv").write_text("a")
    hub.files["notes.txt"] = b"theirs"
    result = sparsexpert.export(base, out, bits=8, push_to_hub=REPO, overwrite=True)
    assert hub.files.keys() & {"patients.csv", "notes.txt", "model.safetensors", "packed.safetensors"} == {
        "notes.txt",
        "packed.safetensors",
    }
    assert "patients.csv" in result.notes[-1]


def test_an_upload_that_would_expose_or_replace_something_is_refused_before_the_work(hub, base, notes, out):
    for private, files, repository, message in [
        (False, {}, REPO, "is public; pass --public"),
        (True, {"README.md": b""}, REPO, "did not upload"),
        (None, {}, "you/expert", "not in you"),
    ]:
        hub.private, hub.files = private, files
        with pytest.raises(SparsexpertError, match=message):
            sparsexpert.prune(base, notes, out, push_to_hub=repository, overwrite=True)
    assert not out.exists()
    sparsexpert.export(base, out, format="hf", push_to_hub=REPO, public=True)
    assert hub.private is False and hub.files

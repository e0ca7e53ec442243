"""Downloads, from a stand-in for the Hugging Face Hub on this machine."""

import hashlib
import http.server
import json
import threading
import time
import types

import huggingface_hub
import pytest
import safetensors.torch
import torch
from test_transformers_weights import save_model

from diptych.engine.store.weights import DownloadFailed, read_weights

OLD, NEW = "a" * 40, "b" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        *_, revision, name = self.path.split("/")
        hub.asked.append(name)
        threading.Event().wait(hub.delay)
        if hub.errors:
            return self.send_error(hub.errors.pop())
        commit = hub.main if revision == "main" else revision
        content = hub.commits[commit].get(name)
        self.send_response(404 if content is None else 200)
        self.send_header("X-Repo-Commit", commit)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        else:
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)
            hub.main = hub.next_main

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model("dinov2", folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": 0.3, "image_std": 2}))
    torch.save(safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "model.safetensors"}


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(commits={OLD: files}, main=OLD, next_main=OLD, asked=[], errors=[], delay=0)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path)}
        settings |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        no_waiting = types.SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
        monkeypatch.setattr(huggingface_hub.utils._http, "time", no_waiting)
        yield server
        server.shutdown()


def test_all_files_are_of_one_commit_although_the_branch_moves(hub, files):
    hub.commits[NEW] = files | {"preprocessor_config.json": b'{"image_mean": 0.9, "image_std": 1}'}
    hub.next_main = NEW
    assert read_weights("hf:lab/tiny").settings["mean"] == (0.3, 0.3, 0.3)
    hub.asked.clear()
    assert read_weights("hf:lab/tiny").settings["mean"] == (0.3, 0.3, 0.3) and not hub.asked


def test_a_snapshot_with_a_bin_file_needs_no_hub(hub, files, tmp_path):
    for name, content in files.items():
        path = tmp_path / "models--lab--tiny/snapshots" / OLD / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    (tmp_path / "models--lab--tiny/refs").mkdir()
    (tmp_path / "models--lab--tiny/refs/main").write_text(OLD)
    assert read_weights("hf:lab/tiny").backbone and not hub.asked


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again_and_one_that_stays_so_is_named(status, hub):
    hub.errors = [status] * 3
    assert read_weights("hf:lab/tiny").backbone
    hub.errors = [status] * 100
    with pytest.raises(DownloadFailed, match=str(status)):
        read_weights("hf:lab/other")


def test_a_silent_hub_is_asked_once_for_as_long_as_the_user_has_set(hub, monkeypatch):
    hub.delay, hub.handle_error = 1, lambda *args: None
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    with pytest.raises(DownloadFailed, match="HF_HUB_ETAG_TIMEOUT"):
        read_weights("hf:lab/tiny")
    assert len(hub.asked) <= 1

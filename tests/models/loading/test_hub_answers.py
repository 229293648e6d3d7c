"""The hub's real client, against a local server that answers as the hub does."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants, file_download, hf_api

import circuit_probe as cp


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answer(self.path.partition("?")[0])
        self.send_response(status)
        known = {"X-Repo-Commit": "d" * 40, "ETag": hashlib.sha256(body).hexdigest()}
        for name, value in (known | headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(hub_cache, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, False)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client waits between tries.
        yield server
        server.shutdown()


def test_a_saved_folder_on_the_hub_loads_with_its_tokenizer_and_frequencies(hub, tmp_path):
    model, folder = cp.load("toy-0l"), tmp_path / "saved"
    cp.save(model, folder)

    def answer(path):
        if "/tree/" in path:
            files = [
                {"type": "file", "path": f.name, "size": 1, "oid": ""} for f in folder.iterdir()
            ]
            return 200, {}, json.dumps(files).encode()
        file = folder / path.rpartition("/")[2]
        return (200, {}, file.read_bytes()) if file.is_file() else (404, {}, b"")

    hub.answer = answer
    again = cp.load("some/toy")
    assert torch.equal(again("def f(x):"), model("def f(x):"))
    assert torch.equal(again.token_frequencies, model.token_frequencies)


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, "gated.*HF_TOKEN"),
        (403, {"X-Error-Code": "GatedRepo"}, "gated.*HF_TOKEN"),
        (429, {}, "rate.*429"),
        (503, {}, "HTTP 503"),
    ],
)
@pytest.mark.parametrize("config", [None, {"model_type": "gpt2"}, {"n_layers": 1}])
def test_a_refusal_is_given_with_its_cause(hub, status, headers, message, config):
    def answer(path):
        if config and path.endswith("/config.json"):
            return 200, {}, json.dumps(config).encode()
        return status, headers, b""

    hub.answer = answer
    with pytest.raises(cp.InputError, match=message) as refused:
        cp.load("some/model")
    assert "no file" not in str(refused.value)

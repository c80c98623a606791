"""Hub names and folders as sources, with a mock hub on loopback."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
import urllib.parse

import huggingface_hub.constants
import onnx
import pytest

import ferrule
from support import assert_close, difference, mlp, normal, reference

COMMIT = "c" * 40
FEEDS = {"x": normal(3, 8)}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        words = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path).removeprefix("/api/models").split("/")
        name, rest = "/".join(words[1:3]), words[3:]
        files = self.server.repositories.get(name)
        if files is None:
            self.reply(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif rest[:1] != ["resolve"]:
            info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}
            self.reply(200, json.dumps(info).encode())
        elif name.endswith("gated"):
            self.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        else:
            path = "/".join(rest[2:])
            self.server.downloads += [path] * (self.command == "GET")
            self.reply(200, files[path], {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(files[path]).hexdigest()})

    do_HEAD = do_GET  # noqa: N815

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for header in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.repositories, server.downloads = {}, []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    endpoint, cache = f"http://127.0.0.1:{server.server_port}", str(tmp_path / "hub")
    # The client reads its variables once, on import.
    template = huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(
        huggingface_hub.constants.ENDPOINT, endpoint
    )
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", cache)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setenv("HF_HUB_CACHE", cache)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.chdir(tmp_path)
    yield server
    disconnect(server)


def disconnect(server):
    server.shutdown()
    server.server_close()


def assert_is_the_mlp(source):
    assert_close(ferrule.compile(source).run(FEEDS), reference(mlp(), FEEDS))


def refusal(source, opener=ferrule.compile):
    with pytest.raises(ferrule.ModelError) as raised:
        opener(source)
    return str(raised.value)


@pytest.mark.parametrize(
    ("source", "path", "others"),
    [
        ("owner/name", "deep/net [v2].onnx", ["README.md"]),
        ("owner/name", "onnx/model.onnx", ["onnx/model_quantized.onnx", "model.safetensors"]),
        ("owner/name/parts/b.onnx", "parts/b.onnx", ["model.onnx"]),
    ],
)
def test_only_the_chosen_file_is_downloaded_and_only_once(hub, source, path, others):
    hub.repositories["owner/name"] = {path: mlp().SerializeToString()} | dict.fromkeys(others, b"other")
    assert_is_the_mlp(source)
    assert_is_the_mlp(source)
    assert hub.downloads == [path]


@pytest.mark.parametrize("in_one_file", [True, False])
def test_external_data_comes_along(hub, tmp_path, in_one_file):
    (folder := tmp_path / "saved").mkdir()
    settings = {"save_as_external_data": True, "size_threshold": 0, "all_tensors_to_one_file": in_one_file}
    onnx.save(mlp(), folder / "model.onnx", location="any name.bin", **settings)
    needed = {f"onnx/{file.name}": file.read_bytes() for file in folder.iterdir()}
    hub.repositories["owner/name"] = needed | {"onnx/model_fp16.onnx_data": b"other"}
    assert_is_the_mlp("owner/name")
    assert sorted(hub.downloads) == sorted(needed)
    assert_is_the_mlp(folder)


def test_each_failure_names_its_cause(hub):
    model = mlp().SerializeToString()
    hub.repositories |= {
        "owner/gated": {"model.onnx": model, "config.json": b"{}"},
        "owner/several": {"encoder.onnx": model, "onnx/decoder.onnx": model},
        "owner/weights": {"model.safetensors": b""},
        "owner/damaged": {"model.onnx": model[:-100]},
    }
    for opener in ferrule.compile, ferrule.InferenceSession, ferrule.llm.load:
        assert "owner/absent is no file or folder, and the Hugging Face hub has no such" in refusal(
            "owner/absent", opener
        )
        assert "owner/gated is a gated model" in refusal("owner/gated", opener)
    assert refusal("owner/several").endswith("them:\n  owner/several/encoder.onnx\n  owner/several/onnx/decoder.onnx")
    assert "no file decoder.onnx. It has:\n  owner/several/encoder.onnx" in refusal("owner/several/decoder.onnx")
    assert "without an ONNX file" in refusal("owner/weights")
    assert "truncated" in refusal("owner/damaged")


def test_without_a_network_the_cache_serves_and_does_not_mislead(hub):
    files = {"model.onnx": difference().SerializeToString(), "small.onnx": mlp().SerializeToString()}
    hub.repositories["owner/name"] = files
    assert_is_the_mlp("owner/name/small.onnx")
    disconnect(hub)
    assert_is_the_mlp("owner/name/small.onnx")
    assert "cannot be reached over the network" in refusal("owner/name")
    assert "cannot be reached over the network" in refusal("owner/other")


def test_without_a_network_what_another_program_cached_serves(hub):
    hub.repositories["owner/name"] = {"model.onnx": mlp().SerializeToString()}
    huggingface_hub.hf_hub_download("owner/name", "model.onnx")
    disconnect(hub)
    with pytest.warns(UserWarning, match="only the cached files"):
        assert_is_the_mlp("owner/name")


def test_a_local_path_is_never_looked_up(hub, tmp_path):
    hub.repositories |= {name: {"model.onnx": b"other"} for name in ("owner/name", "owner/absent", "absent/a.onnx")}
    (tmp_path / "owner/name").mkdir(parents=True)
    onnx.save(mlp(), "owner/name/a.onnx")
    assert_is_the_mlp("owner/name")
    assert "hub" not in refusal("owner/absent") + refusal("absent/a.onnx")
    onnx.save(mlp(), "owner/name/b.onnx")
    assert "owner/name has 2 ONNX files" in refusal("owner/name")
    assert not hub.downloads


def test_the_program_takes_a_name_and_shows_progress(hub, tmp_path):
    def program(*words):
        command = [sys.executable, "-m", "ferrule", *words]
        # The second shows the bar without a terminal.
        environment = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "0", "TQDM_POSITION": "-1"}
        return subprocess.run(command, capture_output=True, text=True, check=False, env=environment)

    hub.repositories["owner/name"] = {"model.onnx": mlp().SerializeToString()}
    result = program("run", "-o", "out/arrays", "--json", "-O1", "--dim=batch=2", "--dce", "owner/name")
    assert result.returncode == 0, result.stderr
    assert "100%" in result.stderr
    assert json.loads(result.stdout)
    assert (tmp_path / "out/arrays/hidden.npy").exists()
    result = program("bench", "owner/absent")
    assert result.returncode == 1
    assert result.stderr.startswith("error: owner/absent is no file or folder")


def test_an_adapter_comes_with_its_weights(hub):
    files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"weights"}
    hub.repositories["owner/adapter"] = files | {"training_args.bin": b"unused"}
    refusal("owner/adapter", ferrule.llm.load)
    assert sorted(hub.downloads) == sorted(files)

"""Downloads through the real huggingface_hub client, from a fake Hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub as hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.features.helpers import prepare_inputs
from tests.tiny_models import HIDDEN_SIZE, reshard_llava, save_tiny_open_clip
from trident.backbones.backbone import describe_backbone
from trident.backbones.hub import pin_model
from trident.backbones.language_model import embed_words
from trident.backbones.spec import CLS
from trident.backbones.towers import ImageEncoder, TextEncoder
from trident.errors import InputError

NAME, COMMIT = "example/llava", "a" * 40


class FakeHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        self.server.requests.append((self.command, path, self.headers["User-Agent"]))
        name = path.rpartition("/")[2]
        status, headers = 200, {"X-Repo-Commit": COMMIT}
        if NAME not in path:
            status, body, headers = 404, b"", {"X-Error-Code": "RepoNotFound"}
        elif "/tree/" in path:
            entries = [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
            body = json.dumps(entries).encode()
        elif name not in files:
            status, body, headers = 404, b"", headers | {"X-Error-Code": "EntryNotFound"}
        else:
            body = files[name]
        headers |= {"ETag": f'"{hashlib.sha256(body).hexdigest()}"', "Content-Length": len(body)}
        self.send_response(status)
        for header, value in headers.items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(llava, tmp_path, monkeypatch):
    directory = reshard_llava(llava, tmp_path / "published", "published")
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        server.files = {file.name: file.read_bytes() for file in directory.iterdir()}
        server.files["pytorch_model.bin"] = b"the same weights again"
        server.requests = []
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(hub.constants, "ENDPOINT", url)
        monkeypatch.setattr(hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def get_downloaded_files(server):
    return {path.rpartition("/")[2] for method, path, _ in server.requests if method == "GET"}


def encode_cls(directory, photos):
    encoder = ImageEncoder(describe_backbone(pin_model(str(directory))))
    [batch] = encoder.encode_images([photos / "images/train-000.png"], [CLS])
    return batch[CLS]


@pytest.mark.slow
def test_downloads_only_required_files_once(server, make_request, monkeypatch, tmp_path):
    backbone = describe_backbone(pin_model(NAME))
    sizes = backbone.model.get_pending_downloads(backbone.tower).values()
    assert list(sizes) == [len(server.files["vision.safetensors"])]
    assert "vision.safetensors" not in get_downloaded_files(server)

    requirements = {"connector": True, "word_vectors": True}
    prepared = prepare_inputs(make_request(backbone=NAME), **requirements)
    assert prepared.provenance["backbone"] == f"{NAME}@{COMMIT}, 28 px"
    assert "vision.safetensors" in get_downloaded_files(server)
    unused_files = {"text.safetensors", "pytorch_model.bin", "tokenizer.json"}
    assert unused_files.isdisjoint(get_downloaded_files(server))

    prepare_inputs(make_request(backbone=NAME, word_model=NAME), **requirements)
    assert "text.safetensors" in get_downloaded_files(server)

    server.requests.clear()
    monkeypatch.setenv("TRIDENT_HOME", str(tmp_path / "empty-cache"))
    prepare_inputs(make_request(backbone=NAME, word_model=NAME), **requirements)
    assert not server.requests


def test_open_clip_repository_is_downloaded_once(server, photos, tmp_path, monkeypatch):
    directory = save_tiny_open_clip(tmp_path / "open-clip")
    server.files = {file.name: file.read_bytes() for file in directory.iterdir()}
    server.files["open_clip_pytorch_model.bin"] = b"the same weights again"
    assert torch.equal(encode_cls(NAME, photos), encode_cls(directory, photos))
    assert "open_clip_pytorch_model.bin" not in get_downloaded_files(server)

    server.requests.clear()
    monkeypatch.setenv("TRIDENT_HOME", str(tmp_path / "empty-cache"))
    encode_cls(NAME, photos)
    assert TextEncoder(pin_model(NAME)).embed_texts(["a red shoe"]).shape == (1, 24)
    assert not server.requests


def test_downloaded_model_loads_without_a_snapshot_download(server, photos, monkeypatch):
    expected = encode_cls(NAME, photos)
    monkeypatch.setattr(hub, "snapshot_download", None)  # it would print a progress bar
    assert torch.equal(encode_cls(NAME, photos), expected)


def test_unknown_model_and_offline_mode_raise_input_error(server, monkeypatch):
    with pytest.raises(InputError, match="nor a model on the hub"):
        pin_model("example/unknown")
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="not downloaded"):
        pin_model(NAME)


def test_llava_submodules_load_without_other_shards(llava, photos, tmp_path):
    vision, text = (reshard_llava(llava, tmp_path / name, "published") for name in ("a", "b"))
    (vision / "text.safetensors").unlink()
    (text / "vision.safetensors").unlink()
    assert encode_cls(vision, photos).shape == (1, HIDDEN_SIZE)
    assert embed_words(pin_model(str(text)), ["red", "shoe"]).shape == (2, 48)


def test_loads_pytorch_bin_weights(models, photos, tmp_path):
    directory = shutil.copytree(models["backbone"], tmp_path / "bin")
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    assert torch.equal(encode_cls(directory, photos), encode_cls(models["backbone"], photos))


def test_missing_tensor_raises_input_error(models, photos, tmp_path):
    directory = shutil.copytree(models["backbone"], tmp_path / "corrupt")
    tensors = load_file(f"{models['backbone']}/model.safetensors")
    del tensors["embeddings.cls_token"]
    save_file(tensors, directory / "model.safetensors")
    with pytest.raises(InputError, match=r"embeddings\.cls_token"):
        encode_cls(directory, photos)

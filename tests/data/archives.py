"""Archives with the same structure as the benchmarks', and a local HTTP server for them."""

import io
import tarfile
import threading
import zipfile
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch

from tests.data.samples import make_image_bytes, make_record
from trident.data.readers.standard_layout import METADATA_FILE, PAIRS_DIRECTORY

SPLITS_ARCHIVE = "compositional_split_natural.tar.gz"


def make_zip(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def make_tar(files, mode="w:gz"):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=mode) as archive:
        for name, data in files.items():
            member = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def make_label_files(prefix, entries, rows):
    metadata = io.BytesIO()
    torch.save(rows, metadata, _use_new_zipfile_serialization=False)
    lists = {
        f"{prefix}{PAIRS_DIRECTORY}/{name}_pairs.txt": "\n".join(
            dict.fromkeys(f"{a} {o}" for a, o, split in entries if split == name)
        ).encode()
        for name in ("train", "val", "test")
    }
    return {**lists, prefix + METADATA_FILE: metadata.getvalue()}


# `entries` has one (attribute, object, split) for each image.


def make_cgqa_archive(entries, prefix="cgqa/"):
    rows = [make_record(f"{n}-{a}-{o}.jpg", a, o, s) for n, (a, o, s) in enumerate(entries)]
    images = {f"{prefix}images/{r['image']}": make_image_bytes(r["image"]) for r in rows}
    return make_zip(images | make_label_files(prefix, entries, rows))


def make_mit_and_zappos_archives(mit, zappos):
    mit_rows = [make_record(f"{a}_{o}/{n}%20a_b.jpg", a, o, s) for n, (a, o, s) in enumerate(mit)]
    mit_images = {
        f"release_dataset/images/{r['image'].replace('_', ' ', 1)}": make_image_bytes(r["image"])
        for r in mit_rows
    }
    mit_images["__MACOSX/release_dataset/images/._a"] = b""
    mit_rows.append(make_record("adj_hat/0.jpg", "NA", "hat", "NA"))
    zappos_rows = [
        make_record(f"{a}_{o}/{n}.3.jpg", a, o, s) | {"_image": f"Shoes/{o}/Dr. Brand's/{n}.3.jpg"}
        for n, (a, o, s) in enumerate(zappos)
    ]
    zappos_images = {
        f"ut-zap50k-images/{r['_image']}": make_image_bytes(r["image"]) for r in zappos_rows
    }
    labels = make_label_files("mit-states/", mit, mit_rows)
    labels |= make_label_files("ut-zap50k/", zappos, zappos_rows)
    return {
        SPLITS_ARCHIVE: make_tar(labels),
        "release_dataset.zip": make_zip(mit_images),
        "ut-zap50k-images.zip": make_zip(zappos_images),
    }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.lstrip("/")
        requested_offset = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append((name, requested_offset))
        if name not in server.files:
            return self.send_error(404)
        data, start = server.files[name], requested_offset if server.supports_ranges else 0
        if start >= len(data):
            return self.send_error(416)
        if (limit := server.byte_limits.pop(0) if server.byte_limits else len(data)) == "busy":
            return self.send_error(503)
        self.send_response(206 if start else 200)
        self.send_header("ETag", f'"{zlib.crc32(data)}"')
        self.send_header("Content-Length", server.content_length or len(data) - start)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        self.end_headers()
        return self.wfile.write(data[start : start + limit])

    def log_message(self, *_):
        pass


@contextmanager
def serve_files(files):
    """Serve `files`. Each request pops `byte_limits`: how many bytes to send, or "busy" for 503."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.byte_limits = dict(files), [], []
        server.supports_ranges, server.content_length = True, None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

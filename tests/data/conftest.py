import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import psutil
import pytest
from PIL import Image

from reglab.data import animal_faces, fashion_mnist
from reglab.data.cache import get_cache_directory


@pytest.fixture(scope="session")
def user_cache_directory():
    return get_cache_directory()


@pytest.fixture(autouse=True)
def cache(user_cache_directory, tmp_path_factory, monkeypatch):
    """An empty cache, and no mirror but those that a test sets up."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("REGLAB_CACHE", str(directory))
    monkeypatch.setattr(fashion_mnist, "MIRRORS", ())
    monkeypatch.setattr(animal_faces, "MIRRORS", ())
    return directory


@pytest.fixture
def set_free_memory(monkeypatch):
    def set_free_memory(byte_count):
        memory = SimpleNamespace(total=byte_count, available=byte_count)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)

    return set_free_memory


@pytest.fixture
def write_images(tmp_path):
    """Write uniform grey images, given as {path: level}, and return their root."""

    def write_images(levels, root="images"):
        for name, level in levels.items():
            path = tmp_path / root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (8, 8), level).save(path)
        return tmp_path / root

    return write_images


class MirrorHandler(BaseHTTPRequestHandler):
    """Serves `server.files` at /BEHAVIOR/NAME, where BEHAVIOR is good or a failure mode."""

    def do_GET(self):
        self.server.requests.append(self.path)
        _, behavior, name = self.path.split("/")
        if behavior == "missing":
            self.send_error(404)
            return
        content = b"<html>Sign in</html>" if behavior == "html" else self.server.files[name]
        if behavior == "slow":
            self.server.closing.wait(0.3)
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(
            content[: len(content) // 2] if behavior in ("truncated", "stalled") else content
        )
        if behavior == "stalled":
            self.server.closing.wait()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.requests, server.closing = {}, [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()

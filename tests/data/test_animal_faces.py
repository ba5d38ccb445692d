import subprocess
import sys
from io import BytesIO
from zipfile import ZipFile

import pytest

from reglab.data import animal_faces as module
from reglab.data.animal_faces import animal_faces
from reglab.errors import Refusal

LEVELS = {"train/cat/a.png": 1, "train/dog/a.png": 2, "val/dog/a.png": 3}


@pytest.fixture
def archive(write_images):
    def pack_archive(directory="afhq", extra="__MACOSX/._afhq"):
        root, content = write_images(LEVELS), BytesIO()
        with ZipFile(content, "w") as archive:
            for name in LEVELS:
                archive.write(root / name, f"{directory}/{name}")
            archive.writestr(extra, "spare")
        return content.getvalue()

    return pack_archive


@pytest.fixture
def serve_archive(server, monkeypatch):
    def serve_archive(content, *behaviors):
        server.files["afhq.zip"] = content
        monkeypatch.setattr(
            module, "MIRRORS", [f"{server.url}/{behavior}/afhq.zip" for behavior in behaviors]
        )

    return serve_archive


def assert_complete(source):
    assert source.classes == ("cat", "dog")
    assert source.train.x[:, 0, 0, 0].tolist() == [1, 2]
    assert source.val is None
    assert (source.test.x[:, 0, 0, 0].tolist(), source.test.y.tolist()) == ([3], [1])


def test_archive_is_downloaded_once_from_first_valid_mirror(archive, serve_archive, server):
    serve_archive(archive(), "html", "truncated", "good")
    assert_complete(animal_faces())
    assert_complete(animal_faces())
    assert len(server.requests) == 3


def test_unpacked_copy_is_read(write_images):
    assert_complete(animal_faces(write_images(LEVELS)))
    with pytest.raises(Refusal, match="no val directory"):
        animal_faces(write_images(LEVELS) / "train")


def test_download_error_suggests_other_sources(archive, serve_archive):
    serve_archive(archive(), "missing")
    with pytest.raises(Refusal, match=r"downloaded.*data=fashion_mnist.*data=image_folder.*404"):
        animal_faces()


@pytest.mark.parametrize(
    ("make_content", "reason"),
    [
        (
            lambda pack_archive: pack_archive(extra="afhq/../../escaped"),
            "outside the target directory",
        ),
        (lambda pack_archive: pack_archive(directory="other"), "no afhq/train"),
        (lambda pack_archive: pack_archive().replace(b"spare", b"spore"), "wrong checksum"),
        (lambda pack_archive: pack_archive()[:-30], "not a valid zip"),
    ],
)
def test_invalid_archive_is_not_unpacked(archive, serve_archive, cache, make_content, reason):
    serve_archive(make_content(archive), "good")
    with pytest.raises(Refusal, match=reason):
        animal_faces()
    assert {path.name for path in cache.rglob("*")} <= {"animal_faces", ".lock"}


def test_oversized_archive_is_not_unpacked(archive, serve_archive, monkeypatch):
    monkeypatch.setattr(module, "MAX_UNPACKED_BYTES", 100)
    serve_archive(archive(), "good")
    with pytest.raises(Refusal, match="would unpack to"):
        animal_faces()


def test_stale_staging_directory_is_discarded(archive, serve_archive, write_images, cache):
    write_images({"train/cat/stale.png": 9}, root=cache / "animal_faces/.unpacking/afhq")
    serve_archive(archive(), "good")
    assert_complete(animal_faces())


def test_concurrent_jobs_download_once(archive, server):
    server.files["afhq.zip"] = archive()
    job = (
        "from reglab.data import animal_faces as module\n"
        f"module.MIRRORS = ['{server.url}/slow/afhq.zip']\n"
        "print(module.animal_faces().train.x[:, 0, 0, 0])"
    )
    jobs = [subprocess.Popen([sys.executable, "-c", job], stdout=subprocess.PIPE) for _ in range(2)]
    assert [job.communicate()[0] for job in jobs] == [b"[1 2]\n"] * 2
    assert len(server.requests) == 1

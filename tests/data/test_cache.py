import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

from reglab.data.cache import load_cached_array
from reglab.errors import Refusal

VALUES = list(range(100))


def test_concurrent_jobs_decode_once():
    decode = Mock(side_effect=lambda: time.sleep(0.1) or np.array(VALUES))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: load_cached_array("key", [], decode).tolist(), range(3)))
    assert results == [VALUES] * 3
    assert decode.call_count == 1


@pytest.mark.parametrize("length", [0, 5, 50, 500])
def test_truncated_array_is_rebuilt(cache, length):
    decode = Mock(return_value=np.array(VALUES))
    load_cached_array("key", [], decode)
    (path,) = cache.rglob("*.npy")
    path.write_bytes(path.read_bytes()[:length])
    assert [load_cached_array("key", [], decode).tolist() for _ in range(2)] == [VALUES] * 2
    assert decode.call_count == 2


def test_outdated_array_is_removed(cache, tmp_path):
    file = tmp_path / "file"
    for text in ("a", "bb"):
        file.write_text(text)
        load_cached_array("key", [file], lambda: np.array(VALUES))
    assert len(list(cache.rglob("*.npy"))) == 1


def test_error_names_unwritable_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("REGLAB_CACHE", str(tmp_path / "file"))
    with pytest.raises(Refusal, match=f"{tmp_path}/file.*REGLAB_CACHE"):
        load_cached_array("key", [], lambda: np.array(VALUES))

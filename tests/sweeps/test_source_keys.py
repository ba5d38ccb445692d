"""The keys under which `study.json` stores data fingerprints."""

import json

import pytest

from reglab.sweeps.planning import decode_source_key, encode_source_key

from harness import ROOT


@pytest.mark.parametrize("arguments", [{}, {"root": "data (1)/a).csv", "size": [8, None]}])
def test_decoding_inverts_encoding(arguments):
    assert decode_source_key(encode_source_key("my.load", arguments)) == ("my.load", arguments)


def test_stored_keys_round_trip():
    manifests = (ROOT / "tests/stored").rglob("study.json")
    keys = [key for path in manifests for key in json.loads(path.read_bytes())["fingerprints"]]
    assert keys
    assert [encode_source_key(*decode_source_key(key)) for key in keys] == keys

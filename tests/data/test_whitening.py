"""`data.normalize=whiten`, against ZCA from a full eigendecomposition."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reglab
from reglab.data.encoder import Encoder
from reglab.data.preprocessing import Normalize, to_float
from reglab.errors import Refusal


def make_smooth_images(n, channels=1, side=6, seed=0):
    steps = np.random.default_rng(seed).normal(0, 15, (n, channels, side, side))
    return (128 + steps.cumsum(2).cumsum(3)).clip(0, 255).astype(np.uint8)


def fit_and_whiten(images):
    encoder = Encoder.fit(images, "whiten")
    return encoder, Normalize.from_encoder(encoder)(to_float(torch.from_numpy(images))).numpy()


def test_whitening_matches_zca_of_square_roots():
    images = make_smooth_images(500)
    roots = np.sqrt(images / 255).reshape(500, -1)
    roots = (roots - roots.mean()) / roots.std()
    variances, directions = np.linalg.eigh(roots.T @ roots / 500)
    expected = roots @ directions / np.sqrt(variances + variances.sum() / 150) @ directions.T
    actual = fit_and_whiten(images)[1].reshape(500, -1)
    np.testing.assert_allclose(actual, expected / np.sqrt(np.square(expected).mean()), atol=0.02)


@given(n=st.integers(1, 40), channels=st.sampled_from([1, 3]), side=st.integers(1, 9))
def test_whitened_images_are_finite_and_match_numpy(n, channels, side):
    for images in (make_smooth_images(n, channels, side), np.zeros((n, 1, side, side), np.uint8)):
        encoder, actual = fit_and_whiten(images)
        assert np.isfinite(actual).all()
        np.testing.assert_allclose(actual, encoder.scale_inputs(images), atol=2e-3)


def test_prediction_and_export_match_test_metrics(tmp_path):
    from reglab.inference.exporting import export_onnx

    x = make_smooth_images(300)
    y = (x[:, 0, 1, 1] > 128).astype(int)
    np.savez(tmp_path / "a.npz", x_train=x[:200], y_train=y[:200], x_test=x[200:], y_test=y[200:])
    options = {"data": "arrays", "data.root": tmp_path / "a.npz", "data.normalize": "whiten"}
    run = reglab.train(**options, hidden=[16], epochs=40, out=tmp_path / "out")
    model = reglab.load_model(tmp_path / "out")
    outputs = model(torch.from_numpy(x[200:]))
    loss = torch.nn.functional.cross_entropy(outputs, torch.from_numpy(y[200:]))
    assert loss.item() == pytest.approx(run.metrics["test/loss"], abs=1e-5)
    assert run.metrics["test/acc"] > 0.7
    assert export_onnx(model, tmp_path / "model.onnx") < 1e-4


def test_features_are_refused():
    with pytest.raises(Refusal, match="needs uint8 images"):
        Encoder.fit(np.ones((5, 3), np.float32), "whiten")

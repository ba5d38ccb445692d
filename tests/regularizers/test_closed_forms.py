"""Real training runs of a linear model, held to scikit-learn's solutions."""

import numpy as np
import pytest
from sklearn.linear_model import ElasticNet, Lasso, Ridge

from harness import load_weights, train_run

N = 200


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    random = np.random.default_rng(0)
    x = random.normal(size=(N, 8)) + 0.3 * random.normal(size=(N, 1))
    y = x @ [2, -1, 0.5, 0, 0, 0, 0.05, 0] + 1 + 0.3 * random.normal(size=N)
    file = tmp_path_factory.mktemp("data") / "line.npz"
    np.savez(file, x=x, y=y, x_val=x[:9], y_val=y[:9], x_test=x[:9], y_test=y[:9])
    return file, x, y


@pytest.fixture
def fit_both(problem, tmp_path):
    """Our coefficients and those of `reference`, each with the intercept last."""
    file, x, y = problem

    def fit_both(reference, *options):
        recipe = ["hidden=[]", "data.normalize=false", "select=last", "val_every=1000", "lr=0.1"]
        recipe += ["data.adapt=false"]  # the same samples stand in every split
        run = train_run(
            tmp_path, "data=arrays", f"data.root='{file}'", *recipe, "epochs=150", *options
        )
        actual = np.concatenate([w.numpy().ravel() for w in load_weights(run).values()])
        reference.fit(x, y)
        return actual, np.append(reference.coef_, reference.intercept_), run.read_result()

    return fit_both


@pytest.mark.parametrize("option", ["l2=0.3", "input_gradient=0.3", "weight_decay=0.6"])
def test_l2_matches_ridge(fit_both, option):
    actual, ridge, _ = fit_both(Ridge(alpha=0.3 * N), option)
    np.testing.assert_allclose(actual, ridge, atol=1e-5)


@pytest.mark.parametrize(
    "optimizer", [[], ["momentum=0.7"], ["optimizer=adam", "lr=0.05", "epochs=400"]]
)
def test_proximal_l1_gives_the_lasso_with_the_same_zeros(fit_both, optimizer):
    # scikit-learn halves the squared error.
    actual, lasso, result = fit_both(
        Lasso(alpha=0.1, tol=1e-9), "l1=0.2", "l1_proximal=true", *optimizer
    )
    np.testing.assert_allclose(actual, lasso, atol=1e-4)
    np.testing.assert_array_equal(actual == 0, lasso == 0)
    assert result.metrics["weights/zero_fraction"] == np.mean(lasso[:-1] == 0) > 0


def test_l1_and_l2_together_give_the_elastic_net(fit_both):
    reference = ElasticNet(alpha=0.2, l1_ratio=0.5, tol=1e-9)
    actual, net, _ = fit_both(reference, "l1=0.2", "l1_proximal=true", "l2=0.1")
    np.testing.assert_allclose(actual, net, atol=1e-4)


def test_input_noise_converges_to_ridge(fit_both):
    options = ["input_noise=0.5", "epochs=1500", "swa=0.9", "lr=0.05"]
    actual, ridge, _ = fit_both(Ridge(alpha=0.5**2 * N), *options)
    np.testing.assert_allclose(actual, ridge, atol=0.01)


def test_proximal_l1_matches_the_subgradient_under_momentum(fit_both):
    early = ["l1=0.2", "momentum=0.99", "lr=1e-4", "epochs=5"]
    plain, proximal = (fit_both(Lasso(), *early, f"l1_proximal={on}")[0] for on in (False, True))
    np.testing.assert_allclose(proximal, plain, atol=1e-5)

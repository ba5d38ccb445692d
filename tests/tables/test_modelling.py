"""Training and prediction on tables, and the layers specific to tabular data."""

import io
import json

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import RobustScaler

import reglab
from reglab import MLP, DataModule, Noise, SwapNoise, load_model, table
from reglab.config.compose import compose_configs
from reglab.config.overrides import normalize_override
from reglab.config.regularizers import REGULARIZERS
from reglab.networks.embeddings import PiecewiseLinearBasis
from reglab.sweeps.applicability import filter_applicable_configs
from reglab.sweeps.planning import Planner, plan_sweep

from harness import interrupt_at_epoch, load_weights, open_onnx, run_cli, train_run

SMALL_MODEL = ["hidden=[32]", "epochs=30", "batch_size=64", "logger=none"]


def make_options(file, target="churn"):
    return ["data=table", f"data.root={file}", f"data.target={target}", *SMALL_MODEL]


@pytest.fixture(scope="module")
def trained_directory(clean_csv, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    process = run_cli("train", *make_options(clean_csv), "members=3", f"out={out}")
    assert process.returncode == 0, process.stderr
    assert "Excluded: customer (an ID)" in process.stdout
    return out


def test_predict_handles_reordered_columns_and_unseen_values(
    trained_directory, customers, tmp_path
):
    new_rows = customers[:50].drop(columns="churn").iloc[:, ::-1].assign(more=1)
    new_rows.loc[0, ["city", "income", "age"]] = ["Atlantis", 1e30, np.nan]
    new_rows.loc[1, "customer"] = "=1+1"
    new_rows.to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)
    process = run_cli("predict", trained_directory, tmp_path / "new.csv", "--format", "csv")
    predictions = pd.read_csv(io.StringIO(process.stdout))
    assert "in row 0 of income" in process.stderr
    assert list(predictions.customer) == [name.replace("=", "'=") for name in new_rows.customer]
    assert (predictions["class"] == customers.churn[:50]).mean() > 0.85
    assert (predictions["std"] > 0).all()
    expected = load_model(trained_directory).predict(customers[1:50]).mean[:, 1]
    assert predictions["p(yes)"][1:].to_numpy() == pytest.approx(expected, abs=1e-5)

    new_rows.drop(columns="age").to_csv(tmp_path / "new.csv", index=False)
    assert (
        "lacks the column age" in run_cli("predict", trained_directory, tmp_path / "new.csv").stderr
    )


def test_evaluate_reproduces_test_metrics_and_accepts_a_new_table(
    trained_directory, customers, clean_csv
):
    (run,) = reglab.load_sweep(trained_directory).to_dict("records")
    assert f"acc {run['test/acc']:.4f}" in run_cli("evaluate", trained_directory).stdout
    is_correct = load_model(trained_directory).predict(clean_csv).mean.argmax(1) == (
        customers.churn == "yes"
    )
    assert (
        f"400 samples  acc {is_correct.mean():.4f}"
        in run_cli("evaluate", trained_directory, clean_csv).stdout
    )


def test_onnx_input_matches_its_feature_metadata(trained_directory, customers, tmp_path):
    assert run_cli("export", trained_directory, "--out", tmp_path / "model.onnx").returncode == 0
    session = open_onnx(tmp_path / "model.onnx")
    joined, columns = pd.to_datetime(customers.joined), []
    metadata = {x.key: x.value for x in onnx.load(tmp_path / "model.onnx").metadata_props}
    for feature in json.loads(metadata["features"]):
        cells = (
            getattr(joined.dt, feature["part"])
            if "part" in feature
            else customers[feature["column"]]
        )
        if feature["kind"] == "category":
            cells = (
                cells.fillna("")
                .astype(str)
                .map({c: i for i, c in enumerate(feature["categories"])})
            )
        converted = {"date": (joined - pd.Timestamp(0)).dt.days, "boolean": cells == "true"}
        columns.append(converted.get(feature["kind"], cells))
    (actual,) = session.run(None, {"input": np.column_stack(columns).astype(np.float32)})
    assert actual == pytest.approx(load_model(trained_directory).predict(customers).mean, abs=1e-4)


def test_dataframe_run_is_reused_on_a_second_call(customers, tmp_path):
    options = {"data.target": "spend", "data.drop": ["churn"], "out": tmp_path, "hidden": [32]}
    run = reglab.train(options, data=customers, quiet=True)
    assert run.metrics["test/r2"] > 0.8
    assert reglab.train(options, data=customers, quiet=True).seconds == run.seconds


@pytest.mark.parametrize(
    "name", ["Body Mass (g)", "Größe", "subject#", "strength(MPa, megapascals)", "it's", "2020"]
)
def test_target_name_with_special_characters_is_a_valid_override(customers, tmp_path, name):
    customers.rename(columns={"spend": name}).to_csv(tmp_path / "a.csv", index=False)
    arguments = [*make_options(tmp_path / "a.csv", name), "data.drop=[churn, city]"]
    (config,) = compose_configs([list(map(normalize_override, arguments))])
    data_options = config.to_dict()["data"]
    assert table(
        data_options["root"], data_options["target"], data_options["drop"]
    ).schema.targets == [name]


def test_robust_scaling_matches_scikit_learn_with_a_smooth_clip(clean_csv):
    data = DataModule(table(clean_csv, "churn"), normalize="robust")
    (batch,), numbers = data.val_dataloader(), data.splits.encoder.layout.numbers
    scaled = (
        RobustScaler().fit(data.splits.train.x[:, numbers]).transform(data.splits.val.x[:, numbers])
    )
    expected = np.nan_to_num(scaled / np.sqrt(1 + (scaled / 3) ** 2))
    assert batch.x[:, : len(numbers)].numpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("transform", [Noise(1.0), SwapNoise(0.5)])
def test_noise_preserves_one_hot_encoding(clean_csv, transform):
    plain, noisy = (
        DataModule(table(clean_csv, "churn"), 400, transforms, normalize="robust")
        for transforms in ([], [transform])
    )
    (before,), (after,), layout = (
        plain.train_dataloader(),
        noisy.train_dataloader(),
        plain.splits.encoder.layout,
    )
    assert not torch.equal(before.x, after.x)
    for one_hot in after.x[:, -sum(layout.sizes) :].split(layout.sizes, 1):
        assert set(one_hot.unique().tolist()) == {0, 1}
        assert one_hot.sum(1).max() == 1


@pytest.mark.parametrize(
    "option",
    [
        *(
            f"{k}={r.sweep_values[0]}"
            for k, r in REGULARIZERS.items()
            if r.sweep_values and r.needs != "images"
        ),
        *("embedding=piecewise_linear", "embedding=none", "category_embedding=2", "optimizer=sgd"),
        *("hidden=[]", "data.normalize=true", "members=4", "members=2 batch_norm=true mixup=0.5"),
    ],
)
def test_every_option_learns_on_mixed_columns(clean_csv, tmp_path, option):
    layers = ["hidden=[16,16]"] * option.startswith(("skip", "stochastic_depth"))
    run = train_run(tmp_path, *make_options(clean_csv), *layers, *option.split())
    assert run.read_result().metrics["test/acc"] > 0.75  # a constant predictor scores 0.6


def test_custom_network_trains_with_table_defaults(clean_csv, tmp_path):
    options = [
        "model._target_=torch.nn.Linear",
        "data=table",
        f"data.root={clean_csv}",
        "data.target=churn",
    ]
    assert train_run(tmp_path, *options).read_result().metrics["test/acc"] > 0.8


def test_ensemble_resumes_bit_for_bit(clean_csv, tmp_path):
    options = [*make_options(clean_csv), "members=3", "swap_noise=0.1", "epochs=6"]
    uninterrupted = load_weights(train_run(tmp_path / "whole", *options))
    interrupt_at_epoch(3, tmp_path / "cut", *options)
    torch.testing.assert_close(
        load_weights(train_run(tmp_path / "cut", *options)), uninterrupted, rtol=0, atol=0
    )


@given(members=st.integers(2, 5), n=st.integers(1, 12))
def test_ensemble_output_matches_member_outputs(members, n):
    torch.manual_seed(n)
    network, x = MLP(6, 3, [5], members=members), torch.randn(n, 1, 2, 3)
    scales = network.members.scale.view(members, 6)
    heads = zip(
        network.output.weight.chunk(members), network.output.bias.chunk(members), strict=True
    )
    member_outputs = torch.stack(
        [
            network.hidden1(x.flatten(1) * s).relu() @ w.T + b
            for s, (w, b) in zip(scales, heads, strict=True)
        ]
    )
    torch.testing.assert_close(
        network.train()(x), member_outputs[torch.arange(n) % members, torch.arange(n)]
    )
    torch.testing.assert_close(network.eval()(x), member_outputs.mean(0))


def test_each_member_gets_each_sample_once_per_epoch(clean_csv):
    data = DataModule(table(clean_csv, "spend"), 50, normalize="robust")
    data.member_count = 3
    epoch_targets = torch.cat([y for _, y in data.train_dataloader()]).view(-1, 3)
    assert not torch.equal(epoch_targets[:, 0], epoch_targets[:, 1])
    train_targets = torch.from_numpy(data.task.for_loss(data.splits.train.y))
    assert torch.equal(epoch_targets.sort(0).values, train_targets.sort(0).values.expand(-1, 3))


@given(st.floats(-3, 3, width=32))
def test_piecewise_linear_terms_sum_to_interpolated_edge_index(x):
    edges = [-2.0, -0.5, 0.0, 1.5]
    terms = PiecewiseLinearBasis([edges])(torch.tensor([[x]])) + 0.5
    assert terms.sum().item() == pytest.approx(np.interp(x, edges, range(4)), abs=1e-5)


def test_leaderboard_excludes_inapplicable_options(clean_csv, tmp_path):
    overrides = [
        "l2=0.1",
        "cutout=0.2",
        "augment.crop.padding=1",
        "label_smoothing=0.1",
        "swap_noise=0.1",
    ]
    base = ["experiment=leaderboard", "data=table", f"data.root={clean_csv}", "data.target=spend"]
    configs, excluded = filter_applicable_configs(
        compose_configs([base, *([*base, override] for override in overrides)]), Planner(tmp_path)
    )
    assert excluded == ["cutout", "augment.crop.padding", "label_smoothing"]
    assert [(c.l2, c.swap_noise, c.ema, c.augment) for c in configs] == [
        (0, 0, 0, {}),
        (0.1, 0, 0, {}),
        (0, 0.1, 0, {}),
    ]


def test_subset_gets_the_same_epochs_as_a_table_of_its_size(customers, clean_csv, tmp_path):
    customers[:100].to_csv(tmp_path / "few.csv", index=False)
    subset = ["data=table", "data.target=churn", f"data.root={clean_csv}", "data.train_size=70"]
    small_table = [*subset[:2], f"data.root={tmp_path / 'few.csv'}"]
    assert [
        job.config.epochs for job in plan_sweep(compose_configs([subset, small_table]), tmp_path)
    ] == [
        140,
        140,
    ]

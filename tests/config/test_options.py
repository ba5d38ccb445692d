"""Option parsing and validation: a command runs, or is refused in one line naming the option."""

import os
import subprocess
import sys
import typing

import pytest
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from reglab.config.compose import compose_config, compose_configs, validate_config
from reglab.config.overrides import create_parser, expand_sweep, normalize_override, to_hydra
from reglab.config.schema import Config
from reglab.errors import Refusal
from reglab.networks import mlp

from harness import ROOT, read_results, run_cli, train_run

PARSE = create_parser()


def build_config(*arguments):
    return compose_configs([[normalize_override(argument) for argument in arguments]])[0]


def test_defaults_match_the_d2l_recipe():
    default = build_config()
    assert (default.hidden, default.dropout, default.lr) == ([256, 256], [0.2, 0.5], 0.5)
    assert (default.optimizer.name, default.batch_size, default.epochs) == ("sgd", 256, 10)
    assert default.weight_decay == default.l1 == default.l2 == 0


@pytest.mark.parametrize(
    ("arguments", "option", "value"),
    [
        ("lr=1e-3", "lr", 0.001),
        ("dropout=.5", "dropout", 0.5),
        ("dropout=0", "dropout", 0),
        ("dropout=[0.3, 0.3]", "dropout", 0.3),
        ("penalize_bias=True", "penalize_bias", True),
        ("epochs=1e2", "epochs", 100),
        ("patience=~", "patience", None),
        ("patience=None", "patience", None),
        ("hidden=64", "dropout", 0.2),
        ("hidden=[]", "dropout", 0),
        ("hidden=[8,8,8]", "dropout", [0.2, 0.5, 0.5]),
        ("precision=32", "precision", "32-true"),
        ("optimizer=adam", "lr", 0.001),
        ("augment=[]", "augment", {}),
    ],
)
def test_equivalent_value_spellings_are_normalized(arguments, option, value):
    assert getattr(build_config(arguments), option) == value


@pytest.mark.parametrize("name", ["mes résultats (2)", "2027", "a,b=c", "l'été [1]", "猫"])
def test_paths_with_special_characters_need_no_quoting(name, tmp_path, monkeypatch):
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    config = build_config(f"out={name}", "data=image_folder", f"data.root=~/{name}")
    assert config.out == config.data.root == str(tmp_path / name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dropuot=0.2", "no option is called dropuot: did you mean dropout?"),
        ("+dropuot=0.2", "no option is called dropuot: did you mean dropout?"),
        ("data.trainsize=9", "did you mean data.train_size?"),
        ("dta.noise=1", "no option is called dta.noise: did you mean data."),
        ("recipe=toy", "no option is called recipe: "),
        ("-m l2=0,1 recipe=toy", "no option is called recipe: "),
        ("-m l2=0,1 +lr=3", "Could not append to config"),
        ("augment=crop,hflip", "or write augment=[crop,hflip] for all"),
        ("seed=range(3)", "requires --multirun"),
        ("optimiser=adam", "did you mean optimizer?"),
        ("optimizer=adma", "optimizer has no choice called adma: did you mean adam?"),
        ("experiment=zzz", "choose from augmentation, benchmark"),
        ("dropout=1.5", "dropout=1.5: must be a rate from 0 to 1"),
        ("dropout=[0.1,0.2,0.3]", "dropout has 3 rates for 2 hidden layers"),
        ("dropout=0.2,0.5", "add -m to sweep over them, or write dropout=[0.2,0.5]"),
        ("dropout=[0.2, 0.5", "cannot parse dropout=[0.2, 0.5"),
        ("dropout", "cannot parse dropout"),
        ("lr=nan", "lr=NaN: must be a finite number above 0"),
        ("epochs=true", "epochs=true: must be an integer"),
        ("activation=rlu", "activation=rlu: must be 'relu', 'leaky_relu'"),
        ("lr=${nowhere}", "lr: Interpolation key 'nowhere' not found"),
        ("-m l2=0,1,-1", "l2=-1: must be a finite number, 0 or more"),
        ("-m dropuot=0,1", "did you mean dropout?"),
        ("-m seed=range(200) l2=range(200)", "40,000 jobs; it may have from 1 to 10,000"),
        ("-m seed=range(1000000000000)", "more than 10,000 values"),
        ("-m l2=interval(0,1)", "`reglab tune` takes intervals"),
        ("-m jobs=1,2", "cannot be swept"),
        ("-m l2=0,1 baseline={l2:2}", "is none of this command's settings"),
        ("hidden=[1000000,1000000]", "hidden=[1000000,1000000] with batch_size=256 needs 32,"),
        ("ema=0.9 swa=0.5", "choose one"),
        ("batch_norm=true batch_size=1", "batch_norm needs a batch_size"),
        ("data=toy monitor=val/acc", "monitor=val/acc needs classes"),
        ("data=toy label_smoothing=0.1", "label_smoothing needs classes"),
        ("data=toy cutmix=1", "cutmix needs images, and data=toy has none"),
        ("data=toy augment=hflip", "augment.hflip needs images"),
        ("augment=hflip augment.hflip.p=2", "augment.hflip.p=2: must be less than or equal to 1"),
        ("scheduler=warmup_linear scheduler.warmup=-1", "scheduler.warmup=-1: must be greater"),
        ("+trainer.max_epoch=3", "trainer: TypeError"),
        ("-m experiment=l1_l2,d2l_dropout", "experiment cannot be swept"),
        ("experiment=l1_l2 seed=0,1 lrr=3", "did you mean lr?"),
        ("swa=0.2 patience=3", "before swa begins"),
        ("out=", "must be a path"),
        ("--epochs=3", "write epochs=VALUE"),
        ("hydra.run.dir=here", "under out=DIRECTORY"),
        ("tune.trials=3", "an option of `reglab tune`"),
        ("-m l2=0,1 --cfg job", "but no -m"),
        ("data=toy +model.dropout=0.3 dropout=0", "dropout=0: model=mlp sets its own"),
        ("data=toy +optimizer.lr=0.3", "optimizer=sgd sets its own"),
        ("data=toy optimizer._target_=torch.optim.Adagrad momentum=0.5", "takes no such argument"),
        ("num_nodes=2", "num_nodes=2 needs out="),
    ],
)
def test_invalid_option_prints_one_line_and_creates_no_output(arguments, message, tmp_path):
    process = run_cli("train", *split_arguments(arguments), cwd=tmp_path)
    assert (process.returncode, process.stdout) == (2, "")
    (line,) = process.stderr.splitlines()
    assert message in line
    assert not list(tmp_path.glob("outputs/*"))


def split_arguments(arguments):
    return [arguments] if ", " in arguments else arguments.split()


@pytest.mark.parametrize(("argument", "text"), [("--help", "l1_l2"), ("lr=-1", "lr=-1: must")])
def test_help_and_refusals_do_not_import_torch(argument, text):
    command = [sys.executable, "-X", "importtime", ROOT / "train.py", argument]
    process = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert text in process.stdout + process.stderr
    assert "hydra" in imported
    assert "torch" not in imported


def test_project_choice_takes_precedence_over_built_in(tmp_path):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/cnn.yaml").write_text("_target_: mine.CNN")
    assert compose_config(["model=cnn"], tmp_path).model == {"_target_": "mine.CNN"}
    assert "channels" in compose_config(["model=cnn"]).model


def test_custom_option_can_be_interpolated():
    assert build_config("+strength=0.25", "l1=${strength}", "l2=${strength}").l2 == 0.25


@pytest.mark.parametrize(
    ("option", "table"),
    [
        ("activation", mlp.ACTIVATIONS),
        ("init", mlp.INITIALIZERS),
        ("dropout_layer", mlp.DROPOUT_CLASSES),
    ],
)
def test_schema_choices_match_mlp_tables(option, table):
    choices, _ = typing.get_args(Config.model_fields[option].annotation)
    assert set(typing.get_args(choices)) == set(table)


def test_expand_sweep_supports_hydra_syntax_and_argument_precedence():
    jobs = expand_sweep(
        PARSE, ["seed=3", "l2=sort(choice(2,1))"], {"seed": "range(5)", "a": "[1,2]"}, {}
    )
    assert jobs == [["seed=3", "a=[1,2]", "l2=1"], ["seed=3", "a=[1,2]", "l2=2"]]
    assert expand_sweep(PARSE, ["++seed=3"], {"seed": "range(5)"}, {}) == [["++seed=3"]]
    assert expand_sweep(PARSE, [], {}, {"a": "1,2", "b": "3"}) == [[], ["a=1"], ["a=2"], ["b=3"]]


def test_cached_composition_equals_per_job_composition():
    arguments = [
        "data=toy",
        "data.noise=1,2",
        "hidden=[],[3]",
        "optimizer=sgd,adam",
        "l1=${data.noise}",
    ]
    jobs = expand_sweep(PARSE, arguments, {}, {})
    for cached, job in zip(compose_configs(jobs), jobs, strict=True):
        composed = compose_config(job).copy()
        runtime = composed.hydra.runtime
        assert cached == validate_config(
            OmegaConf.masked_copy(composed, list(Config.model_fields)), runtime
        )


@given(st.text(st.characters(codec="utf-8", exclude_characters="$")) | st.floats(allow_nan=False))
def test_to_hydra_round_trips_python_values(value):
    assert PARSE(f"key={to_hydra([value])}").value() == [value]


VALUES = {
    "hidden": ["[]", "[1]", "[4,3,5]", "7", "[0]", "null"],
    "activation": ["tanh", "gelu", "elu", "step"],
    "init": ["normal", "kaiming", "xavier"],
    "batch_norm": ["true", "maybe"],
    "dropout": ["auto", "0.5", "1", "[0.1]", "[0,1]", "null", "-0.1"],
    "input_dropout": ["0.3", "1", "2"],
    "dropout_layer": ["torch"],
    **{name: ["1e-3", "10", "1e30", "inf"] for name in ("l1", "l2", "weight_decay", "fgsm")},
    **{name: ["1e-30", "0.5", "1e9"] for name in ("group_lasso", "max_norm", "input_gradient")},
    **{
        name: ["0.5", "1"]
        for name in ("label_smoothing", "cutout", "mixup", "cutmix", "ema", "swa")
    },
    **{name: ["true"] for name in ("l1_proximal", "penalize_bias")},
    "input_noise": ["0.1", "1e30"],
    "lr": ["auto", "1e-9", "1e9", "0", "fast"],
    "momentum": ["0.9", "1"],
    "batch_size": ["1", "2", "96", "1e6", "0", "2.5"],
    "epochs": ["1", "3", "0"],
    "val_every": ["2", "100"],
    "patience": ["1", "0"],
    "monitor": ["val/loss", "val/acc", "test/acc"],
    "select": ["last"],
    "seed": ["7", "9223372036854775807", "-1"],
    "precision": ["bf16-mixed", "64"],
    "optimizer": ["adam", "adamw"],
    "scheduler": ["cosine", "warmup_linear"],
    "augment": ["crop", "[rotation,vflip,noise]", "flips", "jitter"],
    "logger": ["none"],
    "data.train_size": ["1", "2", "0.1", "1000"],
    "data.val_size": ["1", "0"],
    "data.label_noise": ["0.5", "1"],
    "data.normalize": ["false", "true", "symmetric"],
}
CONFIGS = st.lists(
    st.sampled_from([f"{name}={value}" for name, values in VALUES.items() for value in values]),
    min_size=1,
    max_size=6,
    unique_by=lambda override: override.partition("=")[0],
)


@settings(
    max_examples=int(os.environ.get("REGLAB_EXAMPLES", 40)), suppress_health_check=list(HealthCheck)
)
@given(CONFIGS, st.booleans())
def test_any_config_trains_or_refusal_names_an_option(
    tiny, tmp_path_factory, overrides, regression
):
    out = tmp_path_factory.mktemp("any")
    base = ["data=toy", "hidden=[8,8]", "accelerator=cpu"] if regression else tiny
    try:
        train_run(out, *base, "epochs=2", *overrides)
    except Refusal as refusal:
        message = str(refusal)
    else:
        (result,) = read_results(out)
        assert result.status in ("finished", "diverged"), result.message
        event(result.status)
        return
    assert any(override.partition("=")[0] in message for override in overrides), message
    assert not list(out.iterdir())
    event("refused")

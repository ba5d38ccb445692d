"""Which regulariser helps this network on this data, and by how much?

Start reading at `run.py`, which builds, fits, selects and tests one run, and at `learner.py`, which
holds the training step.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"

# Public names by module. Every command imports this file, so each is imported on first access.
_EXPORTS = {
    "api": "load_model load_study load_sweep sweep train",
    "data.animal_faces": "animal_faces",
    "data.arrays": "arrays",
    "data.fashion_mnist": "fashion_mnist",
    "data.image_folder": "image_folder",
    "datamodule": "DataModule",
    "data.source": "Samples Source",
    "data.tables.source": "table",
    "data.toy": "toy",
    "estimators": "Classifier Regressor",
    "errors": "Refusal",
    "inference.model": "Model",
    "learner": "Learner",
    "networks.dropout": "Dropout",
    "networks.mlp": "MLP",
    "networks.introspection": "Weights",
    "regularizers.augmentation": "Augmentation Crop Cutout Flip Noise Rotation SwapNoise",
    "regularizers.mixing": "CutMix Mixup",
    "regularizers.output_penalties": "FGSM InputGradient LabelSmoothing",
    "regularizers.penalty": "Penalty Step UpdateRule",
    "regularizers.weight_penalties": "GroupLasso L1 L2 L2SP MaxNorm ProximalL1 WeightDecay",
    "study": "Run Study",
    "tasks": "Classification MultiLabel Regression Task",
}

if TYPE_CHECKING:  # the same names, for type checkers and editors
    from reglab.api import load_model as load_model
    from reglab.api import load_study as load_study
    from reglab.api import load_sweep as load_sweep
    from reglab.api import sweep as sweep
    from reglab.api import train as train
    from reglab.data.animal_faces import animal_faces as animal_faces
    from reglab.data.arrays import arrays as arrays
    from reglab.data.fashion_mnist import fashion_mnist as fashion_mnist
    from reglab.data.image_folder import image_folder as image_folder
    from reglab.data.source import Samples as Samples
    from reglab.data.source import Source as Source
    from reglab.data.tables.source import table as table
    from reglab.data.toy import toy as toy
    from reglab.datamodule import DataModule as DataModule
    from reglab.errors import Refusal as Refusal
    from reglab.estimators import Classifier as Classifier
    from reglab.estimators import Regressor as Regressor
    from reglab.inference.model import Model as Model
    from reglab.learner import Learner as Learner
    from reglab.networks.dropout import Dropout as Dropout
    from reglab.networks.introspection import Weights as Weights
    from reglab.networks.mlp import MLP as MLP
    from reglab.regularizers.augmentation import Augmentation as Augmentation
    from reglab.regularizers.augmentation import Crop as Crop
    from reglab.regularizers.augmentation import Cutout as Cutout
    from reglab.regularizers.augmentation import Flip as Flip
    from reglab.regularizers.augmentation import Noise as Noise
    from reglab.regularizers.augmentation import Rotation as Rotation
    from reglab.regularizers.augmentation import SwapNoise as SwapNoise
    from reglab.regularizers.mixing import CutMix as CutMix
    from reglab.regularizers.mixing import Mixup as Mixup
    from reglab.regularizers.output_penalties import FGSM as FGSM
    from reglab.regularizers.output_penalties import InputGradient as InputGradient
    from reglab.regularizers.output_penalties import LabelSmoothing as LabelSmoothing
    from reglab.regularizers.penalty import Penalty as Penalty
    from reglab.regularizers.penalty import Step as Step
    from reglab.regularizers.penalty import UpdateRule as UpdateRule
    from reglab.regularizers.weight_penalties import L1 as L1
    from reglab.regularizers.weight_penalties import L2 as L2
    from reglab.regularizers.weight_penalties import L2SP as L2SP
    from reglab.regularizers.weight_penalties import GroupLasso as GroupLasso
    from reglab.regularizers.weight_penalties import MaxNorm as MaxNorm
    from reglab.regularizers.weight_penalties import ProximalL1 as ProximalL1
    from reglab.regularizers.weight_penalties import WeightDecay as WeightDecay
    from reglab.study import Run as Run
    from reglab.study import Study as Study
    from reglab.tasks import Classification as Classification
    from reglab.tasks import MultiLabel as MultiLabel
    from reglab.tasks import Regression as Regression
    from reglab.tasks import Task as Task
else:
    _MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
    __all__ = sorted(_MODULES)

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'reglab' has no attribute {name!r}")
        return getattr(import_module(f"reglab.{_MODULES[name]}"), name)

    def __dir__():
        return [*__all__, "__version__"]

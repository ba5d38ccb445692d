"""Small real data sets that are installed with scikit-learn, and so need no download."""

import numpy as np

from reglab.data.source import Samples, Source

DIGITS_MAX_VALUE = 16


def load_digits() -> Source:
    """Return 1,797 handwritten digits as images of shape (1, 8, 8), with values from 0 to 1."""
    from sklearn import datasets  # slow to import

    digits = datasets.load_digits()
    images = (digits.images[:, None] / DIGITS_MAX_VALUE).astype(np.float32)
    return Source(Samples(images, digits.target), task="classification")


def load_breast_cancer() -> Source:
    """Return 569 tumours with 30 features each, labelled malignant or benign."""
    from sklearn import datasets

    tumours = datasets.load_breast_cancer()
    return Source(Samples(tumours.data, tumours.target_names[tumours.target]))


def load_diabetes() -> Source:
    """Return 442 patients with 10 features each, and their disease progression after one year."""
    from sklearn import datasets

    return Source(
        Samples(*datasets.load_diabetes(return_X_y=True, scaled=False)), task="regression"
    )

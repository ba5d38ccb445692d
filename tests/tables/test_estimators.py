import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from reglab import Classifier, Regressor

from harness import read_doc_examples

SMALL = {"hidden": [32], "epochs": 25, "lr": 0.03, "options": {"ema": 0, "val_every": 5}}


@parametrize_with_checks([Classifier(**SMALL), Regressor(**SMALL)])
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


def test_dataframe_works_in_pipeline_and_cross_validation(customers):
    pipeline = make_pipeline(FunctionTransformer(), Classifier(**SMALL))
    assert cross_val_score(pipeline, customers.iloc[:, :-1], customers.churn, cv=2).min() > 0.8


def test_fitted_estimator_pickles_and_matches_columns_by_name(customers):
    x = customers.drop(columns="spend").astype({"city": "category"})
    fitted = Regressor(**SMALL).fit(x, customers.spend)
    predictions = pickle.loads(pickle.dumps(fitted)).predict(x.iloc[:, ::-1])
    assert np.array_equal(predictions, clone(fitted).fit(x, customers.spend).predict(x))
    assert fitted.score(x, customers.spend) > 0.8
    with pytest.raises(ValueError, match="lacks the column income"):
        fitted.predict(x.drop(columns="income"))


def test_documented_example(customers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    customers.rename(columns={"churn": "Churn"}).to_csv("churn.csv", index=False)
    exec(*read_doc_examples("tables.md", "python"), namespace := {})
    assert namespace["probabilities"].shape == (400, 2)
    assert namespace["scores"].min() > 0.8


@pytest.mark.filterwarnings("ignore:Excluded")
@pytest.mark.parametrize("form", ["objects", "arrow", "sparse", "empty column", "NumPy seed"])
def test_input_forms_give_same_model_as_dataframe(customers, form):
    x, y = customers[["city", "age", "income"]], customers.churn
    expected = Classifier(**SMALL, random_state=3).fit(x, y).predict_proba(x)
    fit_input, predict_input = {
        "objects": [x.to_numpy(object)] * 2,
        "arrow": [pa.Table.from_pandas(x)] * 2,
        "sparse": [x.astype({"age": pd.SparseDtype(int)})] * 2,
        "empty column": [x.assign(remark=np.nan), x.assign(remark="text")],
    }.get(form, [x, x])
    seed = np.int64(3) if form == "NumPy seed" else 3
    actual = Classifier(**SMALL, random_state=seed).fit(fit_input, y).predict_proba(predict_input)
    assert np.array_equal(actual, expected)

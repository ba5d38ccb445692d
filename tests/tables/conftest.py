import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def customers():
    """A column of every type. `churn` depends on `age` and `city`, and `spend` on `income`."""
    generator, row_count = np.random.default_rng(0), 400
    frame = pd.DataFrame(
        {
            "customer": [f"C{number:04}" for number in generator.permutation(row_count)],
            "city": generator.choice(["Zürich", "São Paulo", "New York", "Málaga"], row_count),
            "joined": (
                np.datetime64("2021-01-01")
                + generator.integers(900, size=row_count).astype("m8[D]")
            ).astype(str),
            "age": generator.integers(18, 80, row_count),
            "income": generator.normal(42_000, 9000, row_count).round(2),
            "member": generator.choice(["true", "false"], row_count),
        }
    )
    frame["spend"] = (frame.income / 50 + generator.normal(0, 40, row_count)).round(1)
    risk = (
        (frame.age - 50) / 10 + 3 * (frame.city == "Zürich") + generator.normal(0, 0.5, row_count)
    )
    frame["churn"] = np.where(risk > 0, "yes", "no")
    frame.loc[[3, 17, 40], "income"] = np.nan
    frame.loc[[5, 6, 7, 8], "city"] = None
    return frame


@pytest.fixture(scope="session")
def clean_csv(customers, tmp_path_factory):
    """The path of `customers` as a plain CSV file."""
    path = tmp_path_factory.mktemp("tables") / "customers.csv"
    customers.to_csv(path, index=False)
    return path

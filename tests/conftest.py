import os

# One thread each: tests run in parallel, and results are compared bit for bit.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Overrides for a run of a few milliseconds, on 8×8 images in three classes."""
    generator = np.random.default_rng(0)
    y = np.arange(300) % 3
    x = 0.15 * generator.normal(size=(3, 1, 8, 8))[y] + 0.4 * generator.normal(size=(300, 1, 8, 8))
    file = tmp_path_factory.mktemp("data") / "tiny.npz"
    np.savez(file, x=x.astype(np.float32), y=y)
    sizes = ["data.train_size=97", "data.val_size=101", "data.test_size=101"]
    recipe = ["hidden=[16,12]", "dropout=0", "lr=0.1", "batch_size=32", "epochs=4"]
    return ["data=arrays", f"data.root='{file}'", "accelerator=cpu", *sizes, *recipe]

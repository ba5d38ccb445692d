import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import v2

from reglab.data.batches import Batches
from reglab.data.preprocessing import Normalize, Preprocessing
from reglab.data.source import Samples, Source
from reglab.datamodule import DataModule
from reglab.regularizers.augmentation import Noise


def make_indexed_batches(n, size, augment=(), **options):
    preprocessing = Preprocessing(Normalize(0, 1), augment)
    return Batches(
        torch.arange(n).float()[:, None],
        torch.arange(n),
        preprocessing,
        size,
        torch.device("cpu"),
        **options,
    )


def make_image_source(n=40):
    x = np.random.default_rng(0).integers(0, 256, (n, 3, 6, 5), dtype=np.uint8)
    return Source(Samples(x, np.arange(n) % 2), classes=("a", "b"))


@given(st.integers(1, 60), st.integers(1, 70), st.integers(1, 3))
def test_epoch_has_each_sample_once(n, size, min_batch_size):
    batches = make_indexed_batches(n, size, seed=1, min_batch_size=min_batch_size)
    sizes = [len(batch.y) for batch in batches]
    assert len(sizes) == len(batches)
    assert sorted(torch.cat([batch.y for batch in batches]).tolist()) == list(range(n))
    assert all(torch.equal(batch.x[:, 0], batch.y.float()) for batch in batches)
    assert set(sizes[:-1]) <= {size}
    assert sizes[-1] >= min(min_batch_size, n, size)


@given(st.integers(1, 60), st.integers(1, 70), st.integers(2, 4))
def test_ranks_shard_the_same_batches(n, size, world_size):
    ranks = [
        make_indexed_batches(n, size, seed=1, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    for full_batch, *shards in zip(make_indexed_batches(n, size, seed=1), *ranks, strict=True):
        unpadded = [shard.y for shard in shards if shard.weight]
        assert sorted(torch.cat(unpadded).tolist()) == sorted(full_batch.y.tolist())
        mean_over_ranks = sum(shard.weight * shard.x.mean() for shard in shards) / world_size
        assert mean_over_ranks.item() == pytest.approx(full_batch.x.mean().item(), rel=1e-5)


def test_order_depends_on_seed_and_epoch_but_not_augmentation():
    def get_order(seed, epoch, augment=()):
        return next(
            iter(make_indexed_batches(50, 50, augment, seed=seed, get_epoch=lambda: epoch))
        ).y.tolist()

    assert get_order(0, 0) == get_order(0, 0, [Noise(1)])
    assert len({tuple(get_order(*pair)) for pair in [(0, 0), (0, 1), (1, 0)]}) == 3


def test_augmentation_is_seeded_by_epoch_and_rank_and_preserves_global_rng():
    def get_noise(epoch, rank):
        batches = make_indexed_batches(
            8, 8, [Noise(1)], get_epoch=lambda: epoch, rank=rank, world_size=2
        )
        x, y = next(iter(batches))
        return tuple((x[:, 0] - y).round(decimals=3).tolist())

    before = torch.get_rng_state()
    assert get_noise(0, 0) == get_noise(0, 0)
    assert len({get_noise(0, 0), get_noise(1, 0), get_noise(0, 1)}) == 3
    assert torch.equal(torch.get_rng_state(), before)


def test_batches_match_torchvision_scaling_and_normalization():
    data = DataModule(make_image_source(), normalize=True, augment=[Noise(1)])
    encoder = data.splits.encoder
    mean, std = (np.ravel(values).tolist() for values in (encoder.mean, encoder.std))
    reference = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std)])
    for loader, samples in [
        (data.val_dataloader(), data.splits.val),
        (data.test_dataloader(), data.splits.test),
    ]:
        torch.testing.assert_close(next(iter(loader)).x, reference(torch.from_numpy(samples.x)))


def test_torchvision_transform_is_drawn_per_image():
    source = make_image_source()
    source.train.x[:] = source.train.x[0]
    data = DataModule(source, augment=[v2.RandomHorizontalFlip()])
    assert len(next(iter(data.train_dataloader())).x.unique(dim=0)) == 2

"""torch's DataLoader, Lightning, tf.data and Keras."""

from itertools import islice

import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.utils.data import DataLoader

import merlin_arrow as ma
from tests.support import ids, write_ids


def steps(batches):
    return [ids([batch]) for batch in batches]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 0},
        {"num_workers": 2, "multiprocessing_context": "fork"},
        {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
    ids=["no workers", "fork", "spawn"],
)
def test_a_dataloader_gives_the_loaders_epochs_and_resumes(options, tmp_path):
    dataset = ma.read_parquet(write_ids(tmp_path, [30, 11, 24])).shuffle(window=30)
    dataset = dataset.shard(0, 2).batch(4)
    plain, loader = dataset.loader("torch"), dataset.loader("torch")
    epochs = [steps(plain) for _ in range(4)]
    loader.peek()
    wrapped = DataLoader(
        loader.as_torch_dataset(), None, timeout=60 * options["num_workers"], **options
    )
    for epoch in epochs[:2]:
        torch.manual_seed(0)
        assert (steps(wrapped), len(wrapped)) == (epoch, len(epoch))
    with pytest.raises(ma.StateError, match="may mean epoch 1 or 2"):
        loader.state_dict(steps=0)
    assert steps(islice(wrapped, 3)) == epochs[2][:3]
    with pytest.raises(ma.StateError, match="steps="):
        loader.state_dict()
    loader.load_state_dict(loader.state_dict(steps=3))
    assert [steps(wrapped), steps(wrapped)] == [epochs[2][3:], epochs[3]]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("options", [{}, {"nested": True, "label": "id"}, {"ragged": "native"}])
def test_workers_send_the_loaders_own_batches(options, tmp_path):
    columns = {
        "id": np.arange(7),
        "flag": np.arange(7) % 3 == 0,
        "matrix": np.arange(42, dtype=np.float32).reshape(7, 2, 3),
        "half": torch.arange(7, dtype=torch.bfloat16),
        "history": [[], [], [], [1], [2, 3], [], [4]],
        "user": {"age": np.arange(7) + 20, "name": list("abcdefg")},
    }

    def plain(x):
        if isinstance(x, dict):
            return {key: plain(value) for key, value in x.items()}
        if isinstance(x, list | tuple):
            return list(map(plain, x))
        return plain(x.unbind()) if getattr(x, "is_nested", False) else (x.dtype, x.tolist())

    loader = ma.dataset(columns).batch(3).loader("torch", **options)
    wrapped = DataLoader(
        loader.as_torch_dataset(), None, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    sent = list(wrapped)
    assert plain(sent) == plain(list(loader))
    if not options:
        torch.save([x for x in sent[1].values() if torch.is_tensor(x)], tmp_path / "a")
        sent[1]["id"].fill_(-1)
        assert (sent[1]["user.age"].tolist(), sent[2]["id"].tolist()) == ([23, 24, 25], [6])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stop", [3, 5, 7])
def test_lightning_resumes_from_a_checkpoint(stop, tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen.append(ids([batch]))
            return (self.weight * batch["id"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(checkpoint=None):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1
        )
        trainer = lightning.Trainer(
            max_epochs=3, callbacks=[saver], logger=False, enable_progress_bar=False
        )
        model = Model()
        trainer.fit(model, dataset.loader("torch"), ckpt_path=checkpoint)
        return model.seen

    dataset = ma.dataset({"id": range(19)}).shuffle().batch(4)
    unbroken = fit()
    assert unbroken == [batch for epoch in range(3) for batch in steps(dataset.tables(epoch))]
    assert fit(tmp_path / f"step={stop}.ckpt") == unbroken[stop:]


def test_tf_data_keeps_batches_structure_and_signature():
    rows = {
        "id": np.arange(161),
        "user": {"h": [[i] * (i % 4) for i in range(161)], "name": ["é"] * 161},
        "e": np.ones((161, 3), np.float32),
    }
    dataset = ma.dataset(rows).shuffle().shard(0, 2).batch(2)
    for options in ({}, {"ragged": "native", "nested": True, "label": "id"}):
        plain, loader = (dataset.loader("tensorflow", **options) for _ in range(2))
        data = loader.as_tf_dataset()
        assert data.cardinality() == len(plain) == 41
        for _ in range(2):
            for got, expected in zip(data, plain, strict=True):
                tf.nest.assert_same_structure(got, expected)
                pairs = zip(*(tf.nest.flatten(x, True) for x in (got, expected)), strict=True)
                assert all(np.array_equal(a, b) and a.dtype == b.dtype for a, b in pairs)
    features, label = (
        ma.dataset(rows)
        .batch(8, drop_last=True)
        .loader("tensorflow", label="id")
        .as_tf_dataset()
        .element_spec
    )
    shapes = {key: x.shape.as_list() for key, x in (features | {"id": label}).items()}
    assert shapes == {
        "id": [8],
        "user.h__values": [None],
        "user.h__offsets": [9],
        "user.name": [8],
        "e": [8, 3],
    }


def test_tf_data_resumes_by_steps():
    dataset = ma.dataset({"id": range(20)}).shuffle().batch(3)
    first, second = dataset.loader("tensorflow"), dataset.loader("tensorflow")
    before = ids(first.as_tf_dataset().take(2))
    with pytest.raises(ma.StateError, match="steps="):
        first.state_dict()
    second.load_state_dict(first.state_dict(steps=2))
    rest = second.as_tf_dataset()
    assert (rest.cardinality(), before + ids(rest)) == (5, ids(dataset))


def test_keras_fits_three_whole_epochs():
    import keras

    seen = []

    class Recorder(keras.Model):
        def call(self, features):
            return features["id"]

        def train_step(self, features):
            tf.numpy_function(lambda x: seen.append(x.tolist()), [features["id"]], [])
            return {}

    dataset = ma.dataset({"id": range(150)}).shuffle().batch(4)
    model = Recorder()
    model.compile(jit_compile=False)
    model.fit(dataset.loader("tensorflow").as_tf_dataset(), epochs=3, verbose=0, shuffle=False)
    assert seen == [batch for epoch in range(3) for batch in steps(dataset.tables(epoch))]

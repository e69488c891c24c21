import os
import re
import runpy
import subprocess
import sys
from contextlib import contextmanager, suppress
from ipaddress import ip_address

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "KERAS_BACKEND": "tensorflow"}


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | ENVIRONMENT)
    assert done.returncode == 0, done.stderr
    return done.stdout


def figures(label, output):
    return [float(x) for x in re.findall(rf"\b{label}:? (\d+(?:\.\d+)?)", output)]


def test_the_image_classifier_learns():
    output = run("images.py")
    assert "'image', dtype='float32', dims=(None, 3, 32, 32)" in output
    first, _, last = figures("loss", output)
    assert last < first / 2


def test_images_are_turned_anew_each_epoch_and_alike_each_run(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "images.py"))
    folder = example["draw_shapes"](tmp_path)
    one, other = (example["images"](folder).loader("numpy") for _ in range(2))
    first, again, second = (np.concatenate([x["image"] for x in y]) for y in (one, other, one))
    assert np.array_equal(first, again)
    assert len({x.tobytes() for x in first} & {x.tobytes() for x in second}) < len(first) / 10
    assert sum(batch["label"].sum(0) for batch in one).tolist() == [200, 200, 200]


def test_the_keras_model_beats_popularity():
    output = run("next_item_keras.py")
    first, second, third = figures("loss", output)
    assert first > second > third
    assert figures("hit rate at 20", output) > figures("by popularity", output)


def test_the_jax_model_beats_the_mean():
    untrained, *_, last = errors = figures("RMSE", run("ratings_jax.py"))
    assert errors == sorted(errors, reverse=True)
    assert last < 0.9 * untrained


def test_models_of_three_frameworks_are_scored_written_and_compared(tmp_path):
    from sklearn.metrics import roc_auc_score

    output = run("compare_models.py", tmp_path / "scores")
    parts = sorted((tmp_path / "scores").glob("*.parquet"))
    scores = pq.read_table(list(map(str, parts))).to_pandas()
    assert list(scores) == ["row", "userId", "movieId", "liked", "xgboost", "keras", "torch"]
    assert scores["row"].is_unique
    assert [len(scores)] == figures("held-out ratings", output)
    for model in ("xgboost", "keras", "torch"):
        auc = roc_auc_score(scores["liked"], np.vstack(scores[model]).ravel())
        assert auc > 0.72
        assert re.search(rf"^{model} +{auc:.4f} ", output, re.MULTILINE), output
    assert re.search(r"^torch - xgboost +[-+]\S+ \[", output, re.MULTILINE)


@contextmanager
def torchrun(folder, attempt):
    """Two ranks that meet through files, because torch's TCP store listens on every interface."""
    folder.mkdir(exist_ok=True)
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
        f"--rdzv-endpoint={folder}/agent-{attempt}",
        *(EXAMPLES / "dlrm.py", folder, f"--init-method=file://{folder}/ranks-{attempt}"),
    ]
    local = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    env = os.environ | ENVIRONMENT | local
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as agent:
        try:
            yield agent
        finally:
            for process in [*agent.children(recursive=True), agent] if agent.is_running() else ():
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def finish(folder, attempt):
    import torch

    with torchrun(folder, attempt) as agent:
        output = agent.stdout.read()
        assert agent.wait() == 0
    return output, torch.load(folder / "checkpoint.pt")


def test_dlrm_killed_in_mid_epoch_ends_as_an_unbroken_run(tmp_path):
    output, expected = finish(tmp_path / "unbroken", 0)
    losses, steps = figures("loss", output), int(output.split()[0])
    assert np.mean(losses[-3:]) < 0.8 * losses[0]
    sizes = [pq.read_metadata(x).num_rows for x in (tmp_path / "unbroken/data").glob("*.parquet")]
    assert len(set(sizes)) == 3
    assert steps == -(-sum(sizes) // (2 * 128))

    with torchrun(tmp_path / "broken", 0) as agent:
        assert any(line.startswith("step 150:") for line in agent.stdout)
        ranks = agent.children()
        for rank in ranks:
            rank.suspend()  # so that training does not run on while the sockets are listed
        sockets = [x for process in (agent, *ranks) for x in process.net_connections()]
    assert len(ranks) == 2
    assert all(ip_address(x.laddr.ip).is_loopback for x in sockets)

    output, resumed = finish(tmp_path / "broken", 1)
    [step] = figures("resumed after step", output)
    assert steps < step < expected["step"] == resumed["step"] == 4 * steps
    assert step % steps
    for name, weights in expected["model"].items():
        assert weights.equal(resumed["model"][name]), name

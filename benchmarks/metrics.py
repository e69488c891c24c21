"""Time the metrics, from torch tensors, against scikit-learn, torchmetrics and trec_eval."""

import argparse
from collections.abc import Iterator
from functools import partial
from statistics import median
from time import perf_counter

import numpy as np
import pytrec_eval
import torch
from scipy.stats import bootstrap
from sklearn import metrics as sk
from torchmetrics import functional as tm
from torchmetrics import retrieval
from torchmetrics.classification import BinaryAUROC

from benchmarks.timing import Call, Job, header, row, seconds
from merlin_arrow.metrics import Evaluator, compare, evaluate, evaluate_topk

ITEMS, CATALOG, BATCH, RESAMPLES = 100, 2000, 4096, 200
AT_10 = ["precision@10", "recall@10", "hit_rate@10", "mrr@10", "map@10", "ndcg@10"]
TREC = {"P.10", "recall.10", "success.10", "recip_rank", "map_cut.10", "ndcg_cut.10"}


def rankings(seed: int, rows: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Graded labels, of which a tenth are relevant; scores with ties; and each one's query."""
    rng, shape = np.random.default_rng(seed), (rows // ITEMS, ITEMS)
    labels = rng.integers(1, 4, shape) * (rng.random(shape) < 0.1)
    scores = (rng.normal(8, 1, shape) + labels / 2).round(2).astype(np.float32)
    return tuple(map(torch.from_numpy, (labels, scores, np.indices(shape)[0])))


def clicks(seed: int, rows: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    rng = np.random.default_rng(seed)
    scores, weights = rng.random((2, rows), np.float32)
    return tuple(map(torch.from_numpy, ((rng.random(rows) < scores).astype(int), scores, weights)))


def targets(seed: int, rows: int) -> Iterator[Job]:
    labels, scores, queries = rankings(seed, rows)
    ndcg = retrieval.RetrievalNormalizedDCG(top_k=10)
    yield (
        "NDCG@10 with ties",
        lambda: evaluate(labels, scores, "ndcg@10"),
        {
            "scikit-learn": lambda: sk.ndcg_score(labels.numpy(), scores.numpy(), k=10),
            "torchmetrics": lambda: streamed(ndcg, [(scores, labels, queries)]),
        },
    )
    y, p, _ = clicks(seed, rows)
    yield (
        "Exact AUC",
        lambda: evaluate(y, p, "auc"),
        {
            "scikit-learn": lambda: sk.roc_auc_score(y.numpy(), p.numpy()),
            "torchmetrics": lambda: tm.auroc(p, y, "binary"),
        },
    )


def streamed(metric, batches: list[tuple[torch.Tensor, ...]]) -> object:
    metric.reset()
    for batch in batches:
        metric.update(*batch)
    return metric.compute()


def pointwise(seed: int, rows: int) -> Iterator[Job]:
    y, p, w = clicks(seed, rows)
    host, real = (y.numpy(), p.numpy()), y.float()
    for name, theirs, torchs in [
        (
            "average_precision",
            sk.average_precision_score,
            lambda: tm.average_precision(p, y, "binary"),
        ),
        ("log_loss", sk.log_loss, lambda: torch.nn.functional.binary_cross_entropy(p, real)),
        (
            "accuracy",
            lambda y, p: sk.accuracy_score(y, p > 0.5),
            lambda: tm.accuracy(p, y, "binary"),
        ),
        ("rmse", sk.root_mean_squared_error, lambda: tm.mean_squared_error(p, y, squared=False)),
        ("mae", sk.mean_absolute_error, lambda: tm.mean_absolute_error(p, y)),
    ]:
        other = "torch" if name == "log_loss" else "torchmetrics"
        others = {"scikit-learn": partial(theirs, *host), other: torchs}
        yield name, partial(evaluate, y, p, name), others
    yield (
        "Weighted AUC",
        lambda: evaluate(y, p, "auc", weights=w),
        {"scikit-learn": lambda: sk.roc_auc_score(*host, sample_weight=w.numpy())},
    )
    batches = list(zip(y.split(BATCH), p.split(BATCH), strict=True))
    yield (
        f"AUC in batches of {BATCH:,}",
        partial(streamed, Evaluator("auc"), batches),
        {"torchmetrics": partial(streamed, BinaryAUROC(), [x[::-1] for x in batches])},
    )


def lists(seed: int, rows: int) -> Iterator[Job]:
    labels, scores, queries = rankings(seed, rows)
    host = labels.numpy(), scores.numpy()
    items = list(map(str, range(ITEMS)))
    judged, run = (
        {str(q): dict(zip(items, x, strict=True)) for q, x in enumerate(matrix.tolist())}
        for matrix in host
    )
    trec = pytrec_eval.RelevanceEvaluator(judged, TREC)
    others = {"trec_eval, from ready dicts": partial(trec.evaluate, run)}
    yield "Six metrics at 10", partial(evaluate, labels, scores, AT_10), others
    order = torch.from_numpy(np.random.default_rng(seed).permutation(labels.numel()))
    y, s, groups = (x.ravel()[order] for x in (labels, scores, queries))
    yield "The same, from shuffled rows", partial(evaluate, y, s, AT_10, groups), others
    relevant, ranked = (
        (labels.nonzero()[:, 1], np.r_[0, (host[0] > 0).sum(1).cumsum()]),
        scores.topk(10).indices,
    )
    top = {str(q): {str(x): -i for i, x in enumerate(x)} for q, x in enumerate(ranked.tolist())}
    yield (
        "The same, from top-10 ids",
        partial(evaluate_topk, relevant, ranked, AT_10),
        {"trec_eval, from ready dicts": partial(trec.evaluate, top)},
    )
    yield (
        "NDCG of whole lists",
        partial(evaluate, labels, scores, "ndcg"),
        {"scikit-learn, ignoring ties": partial(sk.ndcg_score, *host, ignore_ties=True)},
    )


def comparison(seed: int, rows: int) -> Iterator[Job]:
    y, a, noise = clicks(seed, max(rows // 100, 1000))
    b = a + noise

    def difference(y: np.ndarray, a: np.ndarray, b: np.ndarray) -> float:
        return sk.roc_auc_score(y, b) - sk.roc_auc_score(y, a)

    options = {"paired": True, "n_resamples": RESAMPLES, "method": "percentile", "rng": seed}
    host = [x.numpy() for x in (y, a, b)]
    yield (
        f"Two AUCs compared on {len(y):,} rows, {RESAMPLES} resamples",
        partial(compare, y, {"a": a, "b": b}, "auc", resamples=RESAMPLES),
        {"scipy, scikit-learn": partial(bootstrap, host, difference, **options)},
    )


def milliseconds(call: Call) -> float:
    """The median of 5, or one call's time if that is over a second."""
    start = perf_counter()
    call()
    took = perf_counter() - start
    return 1000 * (took if took > 1 else median(seconds(call, 0.01) for _ in range(5)))


SUITES = {suite.__name__: suite for suite in (targets, pointwise, lists, comparison)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--scores", type=int, nargs="+", default=[2_000_000, 1000])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    header("Job", "Scores", "Ours, ms", "Other way", "Its ms", "Other ÷ ours")
    for size in args.scores:
        for suite in args.suites:
            for job, ours, others in SUITES[suite](args.seed, size):
                ours()  # loads the kernels
                mine = milliseconds(ours)
                for name, call in others.items():
                    took = milliseconds(call)
                    row(
                        job, f"{size:,}", f"{mine:,.3f}", name, f"{took:,.3f}", f"{took / mine:.1f}"
                    )

"""Every public function, with arguments that work, and values that make no sense in their place."""

import inspect
from functools import partial

import numpy as np
import pyarrow as pa

import merlin_arrow as ma
from merlin_arrow import metrics, ops

NONSENSE = {
    "None": None,
    "object": object(),
    "negative": -7,
    "huge": 10**30,
    "large": 2**62,
    "fraction": 2.5,
    "nan": float("nan"),
    "true": True,
    "empty text": "",
    "text": "no\0such",
    "bytes": b"\xff",
    "empty list": [],
    "mixed list": [None, "x", 1.5],
    "dict": {1: object()},
    "dict by column": {"id": object(), "list": -1},
    "matrix": np.zeros((2, 2)),
    "class": object,
}


def calls(folder):
    """(name, function, its required arguments, what uses its result)."""
    data = {"id": [3, 4, 5], "x": [0.5, None, 2.0], "list": [[1], [], [2, 3]]}
    table, spec = ma.table(data), ma.ColumnSchema("id", dtype="int64", tags=["id"])
    schema, column, dataset = table.schema, table["list"], ma.dataset(data)
    loader, words = dataset.batch(2).loader(), ma.Vocabulary([3, 4], name="id")
    truth, scores, lists = [1, 0, 1], [0.5, 0.25, 0.75], [[1], [2], [3]]
    parquet = ma.write_parquet(data, folder / "in.parquet", overwrite=True)
    ipc = ma.write_ipc(data, folder / "in.arrow", overwrite=True)
    stored = words.write(folder, overwrite=True)
    found = spec.with_properties({"cat_path": str(stored)})
    verbs = {"cast": [{"id": "int32"}], "drop": ["x"], "fill_null": [0], "pad": [2]}
    verbs |= {"filter": [pa.compute.field("id") > 3], "rename": [{"x": "y"}], "select": ["x"]}
    exports = {"to": ["numpy"], "to_arrow": [], "to_pandas": [], "to_polars": []}
    exports |= {"slice": [], "take": [[0]]}
    methods = {
        ma: {
            "ColumnSchema": ["a"],
            "DType": [],
            "Dimension": [],
            "Schema": [],
            "Shape": [],
            "Vocabulary": [[1]],
            "column": [[1, 2]],
            "concat": [[table, table]],
            "convert": [data, "numpy"],
            "dataset": [data],
            "infer_schema": [data],
            "read_ipc": [ipc],
            "read_parquet": [parquet],
            "synthetic": [schema, 3],
            "table": [data],
            "write_ipc": [data, folder / "out" / "ipc", True],
            "write_parquet": [data, folder / "out" / "parquet", True],
        },
        metrics: {
            "Evaluator": [["auc"]],
            "compare": [truth, {"a": scores, "b": scores}, ["auc"]],
            "compare_topk": [lists, {"a": lists, "b": lists}, ["recall@1"]],
            "evaluate": [truth, scores, ["auc"]],
            "evaluate_topk": [lists, lists, ["recall@1"]],
            "inputs": [truth, scores],
        },
        ops: {
            "Clip": ["x", 0, 1],
            "Embedding": ["id", np.ones((6, 2))],
            "Encode": ["id", words],
            "HashBucket": ["id", 4],
            "ListSlice": ["list"],
            "Log1p": ["x"],
            "Normalize": ["x", 0, 1],
            "OneHot": ["id", 6],
        },
    }.items()
    others = [
        (ops.Normalize, {"fit": [data, "x"]}),
        (ma.Schema, {"read": [parquet], "from_arrow": [table.to_arrow().schema]}),
        (ma.Vocabulary, {"read": [stored], "find": [found], "fit": [data, "id"]}),
        (words, {"encode": [[3]], "decode": [[3]], "write": [folder / "out", True]}),
        (spec.dtype, {"to": ["numpy"]}),
        (spec, {"with_dtype": ["int8"], "with_name": ["b"], "with_properties": [{}]}),
        (spec, {"with_shape": [None], "with_tags": ["a"]}),
        (schema, {"drop": ["x"], "select": ["x"], "get": ["x"], "__getitem__": ["x"]}),
        (schema, {"select_by_name": ["x"], "excluding_by_name": ["x"], "__add__": [schema]}),
        (schema, {"select_by_tag": ["a"], "excluding_by_tag": ["a"], "__sub__": [schema]}),
        (schema, {"write": [folder / "schema.json"], "validate": [data], "diff": [schema]}),
        (column, exports),
        (table, verbs | exports | {"to_dict": [], "to_keyed_jagged": ["list"]}),
        (table, {"with_columns": [{"y": truth}], "__getitem__": ["x"]}),
        (ma.table({"g": {"a": [1]}}), {"group": ["g"]}),
        (dataset, verbs | {"batch": [2], "cache": [], "limit": [2], "prefetch": [1]}),
        (dataset, {"map": [ma.table], "flat_map": [ma.table], "repeat": [2], "shard": [0, 2]}),
        (dataset, {"shuffle": [], "tables": [], "zip": [{"y": truth}]}),
        (dataset.batch(2), {"loader": [], "predict": [{"m": lambda batch: batch["id"]}]}),
        (loader, {"load_state_dict": [loader.state_dict()], "set_epoch": [0], "state_dict": []}),
        (
            metrics.Evaluator("auc"),
            {"update": [truth, scores], "merge": [metrics.Evaluator("auc")]},
        ),
        (metrics.Evaluator("recall@1"), {"update_topk": [lists, lists]}),
    ]
    for owner, arguments in [*methods, *others]:
        for name, given in arguments.items():
            label = getattr(owner, "__name__", type(owner).__name__).removeprefix("merlin_arrow.")
            yield f"{label}.{name}", getattr(owner, name), given, partial(_use, table)


def _use(table, result):
    """Lazy results fail late, if they fail."""
    if isinstance(result, ma.Dataset | ma.Loader):
        next(iter(result), None)
    elif isinstance(result, ma.Table | ma.Column):
        result.to_pylist()
    elif type(result).__name__ in ops.__all__:
        result(table).to_pylist()
    repr(result)


def spoiled(function, given):
    """(parameter, the nonsense's name, a call that has it) for each parameter in turn."""
    signature = inspect.signature(function)
    for name, parameter in signature.parameters.items():
        for label, value in NONSENSE.items():
            bound = signature.bind(*given)
            bound.arguments[name] = {
                parameter.VAR_POSITIONAL: (value,),
                parameter.VAR_KEYWORD: {"other": value},
            }.get(parameter.kind, value)
            yield name, label, partial(function, *bound.args, **bound.kwargs)

"""The command's results, against what pyarrow, scikit-learn and plain Python say of the files."""

import json
import math
import shutil

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

import merlin_arrow as ma
from merlin_arrow.cli import main
from merlin_arrow.pipeline import order
from tests.support import BACKENDS, ROOT, write, write_ids

NVTABULAR = ROOT / "tests" / "data" / "nvtabular"
ROWS = {
    "id": [5, 2**53 + 1, -3, 4],
    "age": [31, None, 25, None],
    "price": pa.array([0.1, math.nan, None, 2.5], pa.float32()),
    "history": [[7, 8], None, [9, None, 3], [7]],
    "vector": [[1.0, 2.0]] * 4,
    "city": ["Oslo", None, "Lima", "Pune"],
}


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in this process: its output, or its one line of error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        assert main(list(map(str, arguments))) == code, capsys.readouterr()
        out, err = capsys.readouterr()
        if code < 2:
            return json.loads(out, parse_constant=pytest.fail) if "--json" in arguments else out
        assert not out
        [line] = err.splitlines()
        assert line.startswith("error: ")
        return line

    return run


@pytest.fixture(params=["parquet", "ipc", "URL"])
def store(request, tmp_path):
    """Stores columns in row groups of `rows`, and gives their path."""

    def stored(columns, rows=2):
        if request.param == "ipc":
            feather.write_feather(pa.table(columns), tmp_path / "data", chunksize=rows)
        elif request.param == "parquet":
            write(tmp_path / "data", columns, row_group_size=rows)
        else:
            memory, path = fsspec.filesystem("memory"), f"/{tmp_path.name}/data"
            pq.write_table(pa.table(columns), path, filesystem=memory, row_group_size=rows)
            return f"memory:/{path}"
        return str(tmp_path / "data")

    return stored


def declared(*columns):
    return ma.Schema(columns).write("declared.json")


def domain(name, low, high, **options):
    return ma.ColumnSchema(name, properties={"domain": {"min": low, "max": high}}, **options)


def test_inspect_counts_rows_groups_and_nulls(cli, store):
    path = store(ROWS, 3)
    found = cli("inspect", path, "--scan", "--json")
    assert (found["rows"], found["files"], found["row_groups"]) == (4, 1, 2)
    assert found["row_group_rows"] == {"min": 1, "median": 1, "max": 3}
    nulls = {column["name"]: column["nulls"] for column in found["columns"]}
    assert nulls == {"id": 0, "age": 2, "price": 1, "history": 1, "vector": 0, "city": 1}
    assert found["advice"] == ["A loader needs fill= or mask= for the nulls in 'age', 'history'."]
    assert "4 rows and 6 columns in 1" in cli("inspect", path)


def test_inspect_does_not_guess_nulls(cli, tmp_path):
    write(tmp_path / "a", ROWS, write_statistics=["age", "history.list.element"])
    found = cli("inspect", "a", "--json")
    assert [column["nulls"] for column in found["columns"]] == [None, 2, None, None, None, None]
    assert found["bytes"] == (tmp_path / "a").stat().st_size


@pytest.mark.parametrize("to", BACKENDS)
def test_inspect_shows_the_tensors_that_a_loader_gives(cli, tmp_path, to):
    write(tmp_path / "a", ROWS)
    batch = ma.read_parquet("a").drop("id").batch(2).loader(to, mask=["city"], fill=0).peek()
    del batch["city__mask"]
    found = cli("inspect", "a", "--to", to, "--batch-size", 2, "--json")["tensors"][1:]
    assert {x["key"] for x in found} == batch.keys()
    for x in found:
        assert x["dtype"] in str(batch[x["key"]].dtype)
        assert x["shape"] == ([None] if "__values" in x["key"] else list(batch[x["key"]].shape))


def test_inspect_reports_keys_that_collide(cli, tmp_path):
    write(tmp_path / "a", {"a": [[1]], "a__values": [2]})
    assert "A loader would fail: 'a' and 'a__values'" in cli("inspect", "a")


def test_advice_on_shuffling(cli, tmp_path, monkeypatch):
    def advice(rows, *options):
        columns = {"time": np.arange(4000), "noise": np.random.default_rng(0).random(4000)}
        write(tmp_path / "a", columns, row_group_size=rows)
        return " ".join(cli("inspect", "a", "--json", *options)["advice"])

    assert not advice(1000)
    assert not advice(100, "--window", 1000)
    assert "only 2 of 4 row groups. The row groups differ in 'time', so" in advice(
        1000, "--window", 2000
    )
    assert "only 10 rows, which is slow" in advice(10)
    monkeypatch.setattr(order, "DEFAULT_WINDOW_BYTES", 16_000)
    assert "front to back" in advice(4000)


def test_load_runs_every_epoch(cli, store):
    path = store({"id": range(1000)}, 300)
    found = cli("load", path, "--to", "torch", "--batch-size", 64, "--epochs", 2, "--json")
    assert [epoch["batches"] for epoch in found["epochs"]] == [16, 16]
    for epoch in found["epochs"]:
        assert 0 < epoch["first_batch_seconds"] <= epoch["seconds"]
        assert epoch["rows_per_second"] == pytest.approx(1000 / epoch["seconds"])
    assert found["memory_peak_bytes"] >= found["memory_before_bytes"] > 10**7


def test_load_names_its_own_options_for_nulls(cli, tmp_path):
    write(tmp_path / "a", ROWS)
    assert cli("load", "a", code=3).endswith("row group 0). Pass --fill NUMBER or --mask COLUMN.")
    assert "4 rows into numpy, shuffled" in cli("load", "a", "--fill", -1)
    assert "cannot hold the fill value 9007199254740993" in cli(
        "load", "a", "--fill", 2**53 + 1, code=3
    )
    assert "in order" in cli("load", "a", "--mask", "age", "--mask", "history", "--no-shuffle")
    assert "4 rows" in cli("load", "a", "-c", "id", "-c", "price")


def test_validate_places_the_first_problem_of_every_column(cli, store):
    path = store(ROWS)
    schema = declared(
        ma.ColumnSchema("id", dtype="int32"),
        domain("age", 26, 99),
        domain("price", 0, 1),
        ma.ColumnSchema("history", dims=(None, (1, 2))),
        ma.ColumnSchema("vector", dims=(None,)),
        ma.ColumnSchema("gone"),
    )
    found = cli("validate", path, "--schema", schema, "--json", code=1)
    assert {x["column"]: x["place"] for x in found["problems"]} == {
        "id": f"{path}, row 1",
        "age": f"{path}, row 2",
        "price": f"{path}, row 3",
        "history": f"{path}, row 2",
        "vector": None,
        "gone": None,
    }
    assert (found["valid"], found["complete"], found["not_in_schema"]) == (False, True, ["city"])
    text = cli("validate", path, "--schema", schema, code=1)
    assert "'age' holds 25, outside its domain of 26 to 99" in text
    assert text.endswith("6 problems in 4 rows.\n")


def test_validate_lists_each_broken_rule_with_its_rows(cli, tmp_path):
    write(tmp_path / "a", ROWS)
    schema = declared(domain("id", 0, 9, dtype="int8"), ma.ColumnSchema("age", dtype="int8"))
    for options, more in ((), []), (["--strict"], [("age", "dtype", None, None)]):
        found = cli("validate", "a", "--schema", schema, "--json", *options, code=1)["problems"]
        assert [(x["column"], x["kind"], x["row"], x["count"]) for x in found] == [
            ("id", "dtype", *((None, None) if options else (1, 1))),
            ("id", "domain", 1, 2),
            *more,
        ]


def test_validate_is_exact_at_the_bounds(cli, tmp_path):
    write(tmp_path / "a", ROWS)
    fits = declared(domain("id", -3, 2**53 + 1), domain("price", 0.1, 2.5), domain("history", 3, 9))
    assert cli("validate", "a", "--schema", fits, "--json")["valid"]
    assert "row 1" in cli("validate", "a", "--schema", declared(domain("id", -3, 2**53)), code=1)
    assert "row 2" in cli("validate", "a", "--schema", declared(domain("history", 4, 9)), code=1)
    rounding = declared(ma.ColumnSchema("price", dtype="float16"))
    assert "row 0" in cli("validate", "a", "--schema", rounding, code=1)


def test_validate_finds_a_late_row_by_the_stored_schema(cli, tmp_path):
    folder = write_ids(tmp_path / "ids", [700_000, 700_000], row_group_size=300_000)
    ma.Schema([domain("id", 0, 1_350_000)]).write(folder)
    assert "part_1.parquet, row 650001)" in cli("validate", folder, code=1)


def test_a_size_from_the_first_rows_holds_for_later_ones(cli, tmp_path):
    write(tmp_path / "d" / "0", {"v": pa.ListArray.from_arrays(range(600_001), np.ones(600_000))})
    write(tmp_path / "d" / "1", {"v": [[1.0, 2.0]]})
    schema = declared(ma.ColumnSchema("v", is_list=True, is_ragged=False))
    assert "d/1, row 0)" in cli("validate", "d", "--schema", schema, code=1)


@pytest.mark.parametrize("name", ["clicks", "fixed_and_dtypes", "partitioned", "ragged"])
def test_nvtabular_output_is_valid_and_keeps_its_domains(cli, name):
    folder = NVTABULAR / name / "data"
    rows = sum(pq.read_metadata(path).num_rows for path in folder.rglob("*.parquet"))
    assert cli("validate", folder) == f"No problems in {rows:,} rows.\n"
    cli("schema", "infer", folder, "-o", "inferred.json")
    inferred = ma.Schema.read("inferred.json")
    for column in ma.read_parquet(folder).schema:
        assert column.tags == inferred[column.name].tags
        assert column.properties.items() <= inferred[column.name].properties.items()
    cli("validate", folder, "--schema", "inferred.json")


def test_validate_reports_damage(cli, tmp_path):
    path = write(tmp_path / "a", {"id": range(5000)}, write_page_checksum=True)
    data = bytearray(path.read_bytes())
    data[1000] ^= 1
    for damaged in (data, data[:-20], b"", b"id\n1\n"):
        path.write_bytes(damaged)
        found = cli("validate", path, "--json", code=1)
        assert not found["complete"]
        assert str(path) in found["problems"][0]["finding"]


def test_infer_finds_lengths_and_ranges(cli, store):
    odd = {
        "wide": pa.array([1, 2**64 - 1, 7, 2**63], pa.uint64()),
        "nested": [[[1], []], [[2, 3, 4]], [None, [5]], [[6]]],
        "open": [-math.inf, 1.0, 2.0, 3.0],
        "none": pa.array([None] * 4, pa.int8()),
        "pair": [{"x": 1}, None, {"x": 4}, {"x": None}],
    }
    path = store(ROWS | odd)
    document = cli("schema", "infer", path, "-o", "inferred.pbtxt", "--json")
    schema = ma.Schema.read("inferred.pbtxt")
    assert document == cli("schema", "show", "inferred.pbtxt", "--json")
    assert {c.name: (c.shape[1:], c.properties.get("domain")) for c in schema} == {
        "id": ((), {"min": -3, "max": 2**53 + 1}),
        "age": ((), {"min": 25, "max": 31}),
        "price": ((), {"min": float(np.float32(0.1)), "max": 2.5}),
        "history": (((1, 3),), {"min": 3, "max": 9}),
        "vector": ((2,), {"min": 1, "max": 2}),
        "city": ((), None),
        "wide": ((), {"min": 1, "max": 2**64 - 1}),
        "nested": (((1, 2), (0, 3)), {"min": 1, "max": 6}),
        "open": ((), {"max": 3}),
        "none": ((), None),
        "pair.x": ((), {"min": 1, "max": 4}),
    }
    assert cli("validate", path, "--schema", "inferred.pbtxt") == "No problems in 4 rows.\n"


def test_infer_reads_rows_where_a_footer_has_no_range(cli, tmp_path):
    write(tmp_path / "d" / "day=3" / "a", {"id": [5, 6]})
    write(tmp_path / "d" / "day=12" / "a", {"id": [-9]}, write_statistics=False)
    columns = cli("schema", "infer", "d", "--json")["columns"]
    assert [c["properties"]["domain"] for c in columns] == [
        {"min": -9, "max": 6},
        {"min": 3, "max": 12},
    ]


@pytest.mark.parametrize("format", ["native", "merlin-json", "pbtxt"])
def test_convert_loses_nothing_and_replaces_only_when_asked(cli, format):
    source = ROOT / "schemas" / "clicks.json"
    path = cli("schema", "convert", source, "out/", "--format", format, "--json")["path"]
    assert ma.Schema.read(path) == ma.Schema.read(source)
    assert cli("schema", "diff", source, "out") == "The schemas are equal.\n"
    other = (
        "schema",
        "convert",
        ROOT / "schemas" / "movie_ratings.json",
        "out",
        "--format",
        format,
    )
    assert "--overwrite" in cli(*other, code=3)
    cli("schema", "diff", source, path)
    cli(*other, "--overwrite")
    cli("schema", "diff", source, path, code=1)


def test_convert_never_replaces_data(cli, tmp_path):
    write(tmp_path / "a", ROWS)
    assert "no schema" in cli("schema", "convert", "a", "a", "--overwrite", code=3)
    assert pq.read_metadata("a").num_rows == 4


def test_diff_lists_every_difference(cli):
    column, same = ma.ColumnSchema, {"odd": math.nan}
    old = [column("a", dtype="int8", properties=same), column("b", tags="x"), column("c")]
    new = [
        column("b", dims=(None, 2), properties={"k": None}),
        column("a", dtype="int16", properties=same),
        column("d", dtype="bool"),
    ]
    paths = ma.Schema(old).write("old.json"), ma.Schema(new).write("new.json")
    found = cli("schema", "diff", *paths, "--json", code=1)["differences"]
    assert [tuple(x.values()) for x in found] == [
        ("c", "removed", "unknown", None),
        ("d", "added", None, "bool"),
        ("a", "dtype", "int8", "int16"),
        ("b", "dims", [], [None, 2]),
        ("b", "tags", ["x"], []),
        ("b", "properties.k", None, None),
        (None, "order", ["a", "b"], ["b", "a"]),
    ]


def test_evaluate_agrees_with_scikit_learn(cli, store):
    from sklearn.metrics import log_loss, ndcg_score, roc_auc_score

    rng = np.random.default_rng(0)
    click, (a, b) = rng.integers(0, 2, (50, 8)), rng.random((2, 50, 8))
    user, weight = np.arange(50).repeat(8), rng.random(50).repeat(8)
    mixed = rng.permutation(400)
    columns = {"click": click, "a": a, "b": b, "user": user, "weight": weight}
    path = store({name: values.ravel()[mixed] for name, values in columns.items()}, 64)
    found = cli(
        *("evaluate", path, "--label", "click", "--score", "a", "--score", "b", "--json"),
        *("--metrics", "auc, log_loss", "--metrics", "ndcg@3", "--group", "user"),
        *("--weight", "weight"),
    )
    for name, score in {"a": a, "b": b}.items():
        expected = {
            "auc": roc_auc_score(click.ravel(), score.ravel(), sample_weight=weight),
            "log_loss": log_loss(click.ravel(), score.ravel(), sample_weight=weight),
            "ndcg@3": ndcg_score(click, score, k=3, sample_weight=weight[::8]),
        }
        assert found["scores"][name] == pytest.approx(expected)


def test_evaluate_takes_lists_as_queries_and_says_when_all_rows_are_one(cli, tmp_path):
    write(tmp_path / "a", {"y": [[0, 1], [0]], "s": [[0.9, 0.1], [0.5]], "flat": [1, 0]})
    lists = ("evaluate", "a", "--label", "y", "--score", "s", "--metrics", "mrr")
    assert cli(*lists).split()[-2:] == ["s", "0.2500"]
    assert cli(*lists, "--empty", "skip").split()[-1] == "0.5000"
    assert "--group" not in cli(*lists)
    assert "--group" in cli(
        "evaluate", "a", "--label", "flat", "--score", "flat", "--metrics", "mrr"
    )


@pytest.mark.parametrize("bad", [None, math.nan, 1.5])
def test_evaluate_names_the_column_file_and_row_of_a_bad_score(cli, tmp_path, bad):
    write(tmp_path / "d" / "0", {"y": np.ones(700_000), "model": np.ones(700_000)})
    write(tmp_path / "d" / "1", {"y": [0.0, 1.0], "model": [0.5, bad]})
    line = cli("evaluate", "d", "--label", "y", "--score", "model", "--metrics", "log_loss", code=3)
    assert line.startswith("error: 'model' ")
    assert "d/1, row 1)" in line
    assert "--fill" not in line


@pytest.mark.filterwarnings("default")
def test_an_undefined_metric_is_null_with_a_warning(tmp_path, capsys):
    path = str(write(tmp_path / "a", {"y": [1, 1]}))
    assert not main(
        ["evaluate", path, "--label", "y", "--score", "y", "--metrics", "auc", "--json"]
    )
    out, err = capsys.readouterr()
    assert json.loads(out)["scores"] == {"y": {"auc": None}}
    assert err == "warning: 'auc' is NaN: only one class has weight\n"


def test_backends(cli, monkeypatch):
    import torch

    monkeypatch.setattr(ma.Backend, "registered", dict(ma.Backend.registered))

    class Absent(type(ma.Backend.registered["numpy"])):
        name, module, package = "absent", "no_such_module", "its-package"

    assert "not installed: pip install its-package" in cli("backends")
    found = {x["name"]: x for x in cli("backends", "--check", "--json")["backends"]}
    assert (found["torch"]["version"], found["torch"]["error"]) == (torch.__version__, None)

    Absent.module = "numpy"
    Absent.owns = lambda *_: False
    Absent.from_numpy = lambda *_: 1 / 0
    assert "broken: division by zero" in cli("backends", "--check", code=1)


def test_the_demo_learns_and_keeps_only_new_folders(cli):
    found = cli("demo", "--rows", 60_000, "--keep", "clicks", "--json")
    first, second, third = (epoch["loss"] for epoch in found["epochs"])
    assert math.log(2) > first > second > third
    assert "exists" in cli("demo", "--rows", 10, "--keep", "clicks", code=3)
    assert cli("validate", "clicks") == "No problems in 60,000 rows.\n"


@pytest.mark.parametrize("command", ["inspect", "load", "validate", "schema infer", "schema show"])
def test_files_without_rows_and_odd_paths(cli, tmp_path, command):
    path = write(tmp_path / "a [b] é" / "c", pa.table(ROWS).slice(0, 0))
    assert cli(*command.split(), path.parent)
    assert cli(*command.split(), path, "--json")


def test_several_paths_are_one_data_set(cli, tmp_path):
    write_ids(tmp_path / "ids", [2, 3, 4])
    shutil.copy("ids/part_0.parquet", "extra")
    assert cli("inspect", "ids/part_[12]*", "extra", "--json")["rows"] == 9


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("inspect nowhere", 3, "No such file or folder: "),
        ("validate nowhere", 3, "No such file or folder: "),
        ("schema show nowhere", 3, "nowhere"),
        ("inspect text", 3, "text cannot be read as parquet"),
        ("validate a --schema text", 3, "text"),
        ("validate a -c prize", 3, "Did you mean 'price'?"),
        ("load a --to torhc", 3, "no backend 'torhc'"),
        ("inspect a --schema flat.json", 3, "Correct the shape with --schema."),
        ("evaluate a --label id --score id --metrics acu", 3, "Did you mean 'auc'?"),
        ("evaluate a --label id --score city --metrics auc", 3, "'city'"),
        ("schema convert a memory://schema.json", 3, "not a local path"),
        ("load a --batch-size 0", 2, "--batch-size"),
        ("load a --fill much", 2, "--fill"),
        ("load a --no-shuffle --window 5", 2, "--window"),
        ("load a --schema flat.json --no-schema", 2, "not both"),
        ("schema infer a --format pbtxt", 2, "--output"),
        ("inspcet a", 2, "No such command"),
    ],
)
def test_a_failure_is_one_line(cli, tmp_path, arguments, code, message):
    write(tmp_path / "a", ROWS)
    (tmp_path / "text").write_text("not\ndata\n")
    ma.Schema([ma.ColumnSchema("history", dims=(None,))]).write("flat.json")
    assert message in cli(*arguments.split(), code=code)


def test_a_traceback_is_shown_on_request(tmp_path, capsys):
    assert main(["--traceback", "inspect", str(tmp_path / "nowhere")]) == 3
    assert "Traceback (most recent call last)" in capsys.readouterr().err

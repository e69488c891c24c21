import pickle
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import merlin_arrow as ma
from merlin_arrow.backends import deferred
from merlin_arrow.pipeline import vocabulary as module
from tests.stored import FORMAT_1, NVTABULAR
from tests.support import write


@pytest.fixture(params=[False, True], ids=["Arrow", "kernel"])
def search(request, monkeypatch):
    monkeypatch.setattr(deferred, "worth_a_kernel", lambda _: request.param)


@pytest.mark.parametrize(
    "path", sorted(NVTABULAR.glob("*/categories/unique.*")), ids=lambda x: x.name
)
def test_ids_are_those_that_pandas_reads(path, search):
    frame, vocabulary = pd.read_parquet(path), ma.Vocabulary.read(path)
    values = frame.iloc[:, 0].tolist()
    assert vocabulary.encode(values).to_pylist() == frame.index.tolist()
    assert vocabulary.decode(frame.index).to_pylist() == values
    assert (vocabulary.cardinality, frame.index[0]) == (frame.index[-1] + 1, 3)


def test_decoding_gives_the_counts_that_nvtabular_saw():
    dataset = ma.read_parquet(NVTABULAR / "clicks" / "data")
    vocabulary = ma.Vocabulary.find(dataset.schema["C2"])
    seen = Counter(vocabulary.decode(dataset.collect()["C2"]).to_pylist())
    assert [seen[value] for value in vocabulary.values.to_pylist()] == vocabulary.counts.to_pylist()


KINDS = [
    st.integers(-(2**63), 2**63 - 1),
    st.integers(0, 5),
    st.text(max_size=9),
    st.binary(max_size=2),
    st.floats(allow_nan=False),
    st.booleans(),
    st.dates(),
    st.datetimes(),
]


@given(data=st.data())
def test_against_a_dict(data, search):
    kind = data.draw(st.sampled_from(KINDS))
    seen = data.draw(st.lists(st.none() | kind, max_size=30))
    counts = Counter(value for value in seen if value is not None)
    order = sorted(counts, key=lambda value: (-counts[value], value))
    vocabulary = ma.Vocabulary.fit({"x": seen}, "x")
    assert vocabulary.values.to_pylist() == order

    item = st.none() | kind | st.sampled_from(seen or [None])
    rows = [*data.draw(st.lists(st.none() | st.lists(item, max_size=4), max_size=4)), []]
    lookup = {value: i + 3 for i, value in enumerate(order)} | {None: 1}
    encoded = vocabulary.encode(rows)
    assert encoded.to_pylist() == [row and [lookup.get(x, 2) for x in row] for row in rows]
    decoded = [row and [x if x in counts else None for x in row] for row in rows]
    assert vocabulary.decode(encoded).to_pylist() == decoded


def test_many_values(search):
    rng = np.random.default_rng(0)
    known, asked = rng.permutation(50_000)[:20_000] << 32, rng.integers(0, 50_000, 30_000) << 32
    lookup = {value: i + 3 for i, value in enumerate(known.tolist())}
    for dtype in (np.int64, str):
        encoded = ma.Vocabulary(known.astype(dtype)).encode(pa.array(asked.astype(dtype))[5:])
        assert encoded.to_pylist() == [lookup.get(value, 2) for value in asked[5:].tolist()]


def ranking(values):
    return sorted(Counter(values).items(), key=lambda pair: (-pair[1], pair[0]))


def fitted_pairs(data):
    vocabulary = ma.Vocabulary.fit({"x": data}, "x")
    return list(zip(vocabulary.values.to_pylist(), vocabulary.counts.to_pylist(), strict=True))


@given(st.binary(max_size=20), st.lists(st.lists(st.sampled_from(b"\0a\xff"), max_size=40)))
def test_strings_that_differ_in_one_byte_or_in_length(search, prefix, tails):
    seen = [prefix + bytes(tail) for tail in tails]
    assert fitted_pairs(pa.array([b"cut", *seen], pa.binary())[1:]) == ranking(seen)
    known = list(dict.fromkeys(seen))
    near = [x[:i] + b"b" + x[i + 1 :] for x in known for i in range(len(x) + 1)]
    vocabulary, asked = ma.Vocabulary(pa.array(known, pa.binary())), seen + near
    ids = vocabulary.encode(asked)
    assert ids.to_pylist() == [known.index(x) + 3 if x in known else 2 for x in asked]
    assert vocabulary.decode(ids).to_pylist() == [x if x in known else None for x in asked]


def test_strings_with_one_digest_stay_apart(monkeypatch):
    from merlin_arrow.backends import hashing

    def by_length(offsets, data, out):
        out[:] = np.diff(offsets)

    monkeypatch.setattr(deferred, "worth_a_kernel", lambda _: True)
    monkeypatch.setattr(hashing, "_digest", by_length)
    for size in (1, 7, 8, 9, 16, 17, 30):
        known = "a" * size
        others = [known[:i] + "b" + known[i + 1 :] for i in range(size)]
        assert ma.Vocabulary([known]).encode([known, *others]).to_pylist() == [3] + [2] * size
        assert ma.Vocabulary([known, others[0]]).encode([others[0], known]).to_pylist() == [4, 3]
        assert fitted_pairs([*others, known, known]) == ranking([*others, known, known])


@pytest.mark.parametrize("dtype", [np.int64, str])
def test_fitting_many_values_and_great_counts(dtype, search):
    rare = np.random.default_rng(0).integers(-(10**9), 10**9, 40_000)
    seen = np.concatenate([rare, rare[::3], np.repeat([1, 2, 3], [65_535, 70_000, 65_534])])
    assert fitted_pairs(seen.astype(dtype)) == ranking(seen.astype(dtype).tolist())
    parts = ({"x": part} for part in np.array_split(seen.astype(dtype), 7))
    whole, streamed = (ma.Vocabulary.fit(x, "x") for x in ({"x": seen.astype(dtype)}, parts))
    assert (streamed, streamed.counts) == (whole, whole.counts)


@pytest.mark.parametrize("dtype", [f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)])
def test_integers_at_the_ends_of_their_range(dtype, search):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    for seen in ([low, high, high] * 100, [high, high - 1, high], [low + 1, low, low + 1]):
        data = np.array(seen, dtype)[::-1]
        assert fitted_pairs(data) == ranking(seen)
        vocabulary = ma.Vocabulary.fit({"x": data}, "x")
        assert vocabulary.decode(vocabulary.encode(data)).to_pylist() == seen[::-1]
    with pytest.raises(ma.ConversionError, match=f"holds {high}, but ids run"):
        vocabulary.decode(np.array([3, high], dtype))


def test_columns_keep_their_framework_shape_and_tags(backend):
    vocabulary = ma.Vocabulary(["a", "b"], name="word")
    schema = [ma.ColumnSchema("x", tags=["item", "continuous"])]
    padded = ma.table({"x": [["b", None], ["z"]]}, schema).to(backend).pad(3)["x"]
    encoded = vocabulary.encode(padded)
    assert (encoded.backend, np.asarray(encoded.values).tolist()) == (
        backend,
        [[4, 1, 0], [2, 0, 0]],
    )
    assert (encoded.schema.tags, encoded.schema.int_domain) == (
        {"item", "categorical"},
        (0, 4, "word"),
    )
    assert vocabulary.decode(encoded).to_pylist() == [["b", None, None], [None] * 3]
    assert ma.Vocabulary.fit({"x": padded}, "x").values.to_pylist() == ["b", "z"]


def test_types_are_matched_exactly_or_raise(search):
    numbers = ma.Vocabulary([7, 2**53 + 1])
    assert numbers.encode([7.0, np.nan, 2.0**53]).to_pylist() == [3, 1, 2]
    assert numbers.encode(np.array([7], np.uint8)).to_pylist() == [3]
    assert ma.Vocabulary(["é"]).encode(["é".encode()]).to_pylist() == [3]
    for values in (["7"], [7.5]):
        with pytest.raises(ma.ConversionError, match="'column'"):
            numbers.encode(values)
    for bad in (-1, 5):
        with pytest.raises(ma.ConversionError, match=f"holds {bad}, but ids run from 0 to 4"):
            numbers.decode([3, bad])
    for values in ([1, 1], [1, None], [0.0, -0.0], [[1]]):
        with pytest.raises(ma.SchemaError):
            ma.Vocabulary(values)


def test_fitting_a_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_FEWEST_TO_MERGE", 2)
    rows = {"a": [1, 2, 2, 9], "b": pa.array([[2, 3], [3], [], [1, 3]], pa.list_(pa.int8()))}
    dataset = ma.read_parquet(ma.write_parquet(rows, tmp_path / "data", row_group_rows=1))
    for data in (dataset, iter(dataset.batch(1)), rows):
        joint = ma.Vocabulary.fit(data, ["a", "b"], min_count=2)
        assert (joint.name, joint.values.to_pylist(), joint.counts.to_pylist()) == (
            "a_b",
            [2, 3, 1],
            [3, 3, 2],
        )
    assert ma.Vocabulary.fit(dataset, "a", max_size=5).cardinality == 5
    with pytest.raises(ma.SchemaError, match="cannot hold"):
        ma.Vocabulary.fit({"a": [1], "b": ["1"]}, ["a", "b"])


def test_saving(tmp_path):
    vocabulary = ma.Vocabulary.fit({"city": ["Åre", "Lima", "Lima"]}, "city")
    path = vocabulary.write(tmp_path / "categories")
    assert pd.read_parquet(path).to_dict() == {
        "city": {3: "Lima", 4: "Åre"},
        "city_size": {3: 2, 4: 1},
    }
    for again in (ma.Vocabulary.read(path), ma.Vocabulary.read(FORMAT_1 / path.name)):
        assert (again, again.counts.to_pylist()) == (pickle.loads(pickle.dumps(vocabulary)), [2, 1])
    with pytest.raises(FileExistsError):
        vocabulary.write(path)
    data = ma.write_parquet({"city": ma.Vocabulary.read(path).encode(["Åre"])}, tmp_path / "data")
    assert ma.Vocabulary.find(ma.read_parquet(data).schema["city"]) == vocabulary


@pytest.mark.parametrize("kept", ["categories", "workflow", "workflow_head"])
def test_found_after_the_folder_has_moved(kept, tmp_path, monkeypatch):
    for part in ("data", kept):
        shutil.copytree(NVTABULAR / "clicks" / part, tmp_path / "moved" / part)
    expected = ma.Vocabulary.read(NVTABULAR / "clicks" / "categories" / "unique.C1.parquet")
    decoy = ma.Vocabulary(expected.values[::-1], name="C1")
    monkeypatch.chdir(decoy.write(tmp_path / "x" / "y" / "categories").parent.parent)
    schemas = [ma.Schema.read(tmp_path / "moved/data/.merlin/schema.json")]
    schemas += [ma.read_parquet(tmp_path / "moved" / "data").collect().to("torch").schema]
    assert [ma.Vocabulary.find(schema["C1"]) for schema in schemas] == [expected] * 2


def test_a_vocabulary_from_another_fit_is_not_taken(tmp_path):
    data = shutil.copytree(NVTABULAR / "clicks" / "data", tmp_path / "a" / "b" / "data")
    schema = ma.Schema.read(data)
    with pytest.raises(FileNotFoundError, match="root="):
        ma.Vocabulary.find(schema["C1"])
    right = ma.Vocabulary.find(schema["C1"], root=NVTABULAR / "clicks")
    ma.Vocabulary(right.values[1:], name="C1").write(data.parent / "categories")
    with pytest.raises(ma.SchemaError, match="another fit"):
        ma.Vocabulary.find(schema["C1"])
    right.write(data.parent / "first" / "categories")
    assert ma.Vocabulary.find(schema["C1"]) == right
    ma.Vocabulary(right.values[::-1], name="C1").write(data.parent / "second" / "categories")
    with pytest.raises(ma.SchemaError, match="which differ"):
        ma.Vocabulary.find(schema["C1"])
    with pytest.raises(ma.SchemaError, match="no cat_path"):
        ma.Vocabulary.find(schema["I1"])


def test_other_numberings(tmp_path):
    def saved(name, values, index):
        pd.DataFrame({"x": values}, index=index).to_parquet(tmp_path / name)
        return ma.Vocabulary.read(tmp_path / name)

    old = saved("old", [None, "a"], pd.RangeIndex(2))
    assert old.encode(["a", None, "z"]).to_pylist() == [1, 0, 0]
    hashed = saved("hashed", ["a", "b"], [6, 7])
    assert hashed.encode(["b", None]).to_pylist() == [7, 1]
    with pytest.raises(ma.ConversionError, match=r"holds z, .* 4 buckets"):
        hashed.encode(["z"])
    assert ma.Vocabulary.read(hashed.write(tmp_path / "again")) == hashed
    (tmp_path / "parts").mkdir()
    saved("parts/part.2.parquet", ["a"], pd.RangeIndex(3, 4))
    saved("parts/part.10.parquet", ["b"], pd.RangeIndex(4, 5))
    assert ma.Vocabulary.read(tmp_path / "parts") == ma.Vocabulary(["a", "b"])
    with pytest.raises(ma.DataError, match="not consecutive"):
        saved("sorted", ["a", "b"], [4, 3])
    pq.write_table(pq.read_table(tmp_path / "parts" / "part.2.parquet")[:0], tmp_path / "cut")
    with pytest.raises(ma.DataError, match="Rows were added or removed"):
        ma.Vocabulary.read(tmp_path / "cut")
    with pytest.raises(ma.DataError, match="one column of values"):
        ma.Vocabulary.read(NVTABULAR / "clicks" / "data")


def test_a_column_named_labels_keeps_its_values(tmp_path):
    vocabulary = ma.Vocabulary.fit({"labels": [7, 7, 8]}, "labels")
    assert ma.Vocabulary.read(vocabulary.write(tmp_path)).values.to_pylist() == [7, 8]


def test_a_folder_of_several_vocabularies_is_not_one():
    with pytest.raises(ma.DataError, match="not the parts of one vocabulary"):
        ma.Vocabulary.read(NVTABULAR / "clicks" / "categories")


def test_a_max_size_of_0_does_not_give_an_empty_vocabulary():
    with pytest.raises(ValueError, match="max_size"):
        ma.Vocabulary.fit({"a": [1]}, "a", max_size=0)


def test_chunks_that_pandas_made_floats_of(search):
    def fitted(*chunks):
        return ma.Vocabulary.fit((pd.DataFrame({"a": chunk}) for chunk in chunks), "a")

    assert fitted([1, 2**53 + 1], [1, None]) == ma.Vocabulary([1, 2**53 + 1])
    words = fitted([np.nan], ["x"])
    assert (words.values.to_pylist(), words.encode(pd.Series([np.nan])).to_pylist()) == (["x"], [1])
    with pytest.raises(ma.ConversionError, match="is float64"):
        words.encode([np.nan, 1.0])
    for other in ([0.5], [2**63]):
        with pytest.raises(ma.SchemaError, match="cannot hold"):
            fitted([-1], other)


def test_an_absolute_cat_path_is_not_passed_over_for_a_neighbour(tmp_path):
    right = ma.Vocabulary.read(ma.Vocabulary(["a", "b"], name="x").write(tmp_path / "new"))
    data = ma.write_parquet({"x": right.encode(["a"])}, tmp_path / "run" / "data")
    schema = ma.read_parquet(data).schema["x"]
    ma.Vocabulary(["b", "a"], name="x").write(tmp_path / "run" / "categories")
    with pytest.raises(ma.SchemaError, match="which differ"):
        ma.Vocabulary.find(schema)
    assert ma.Vocabulary.find(schema, root=tmp_path / "new") == right


def test_ids_shifted_into_a_single_table_raise(tmp_path):
    path = tmp_path / "categories" / "unique.x.parquet"
    path.parent.mkdir()
    pd.DataFrame({"x": ["a", "b"]}, index=pd.RangeIndex(33, 35)).to_parquet(path)
    ma.Vocabulary(["b", "a"], name="x").write(tmp_path / "other" / "categories")
    properties = {"cat_path": "categories/unique.x.parquet", "domain": {"min": 0, "max": 4}}
    with pytest.raises(ma.DataError, match="single_table"):
        ma.Vocabulary.find(ma.ColumnSchema("x", properties=properties), root=tmp_path)
    write(path.with_name("meta.x.parquet"), {"kind": ["oov", "unique"], "offset": [2, 3]})
    with pytest.raises(ma.DataError, match="single_table"):
        ma.Vocabulary.read(path)


def test_vocabularies_inside_a_data_folder_are_not_its_rows(tmp_path):
    folder = ma.write_parquet({"a": [5]}, tmp_path / "data")
    path = ma.Vocabulary([1], name="a").write(folder / "categories")
    ma.write_parquet({"a": [6]}, folder, overwrite=True)
    assert ma.read_parquet(folder).collect().to_pylist() == [{"a": 6}]
    assert ma.read_parquet(path.parent).collect().to_pylist() == [{"a": 1}]

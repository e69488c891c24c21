import json
import os
import pickle
import shutil
from pathlib import Path

import jsonschema
import pyarrow.parquet as pq
import pytest
from google.protobuf import json_format, text_format
from hypothesis import given
from tensorflow_metadata.proto.v0 import schema_pb2

import merlin_arrow as ma
from merlin_arrow.io import schemas
from tests import stored
from tests.stored import FILES, FORMAT_1, NVTABULAR, exactly
from tests.support import ROOT

CORPUS = os.environ.get("MERLIN_ARROW_CORPUS")
PUBLIC = (
    sorted(x.parent.name for x in Path(CORPUS).glob("schemas/*/expected.json")) if CORPUS else []
)
SPECIFICATION = jsonschema.Draft202012Validator(
    json.loads((ROOT / "schemas/schema-1.json").read_text())
)
HAND_WRITTEN = """
# Clicks, für März
feature {
  name: "city" type: BYTES domain: "cities"
  presence { min_fraction: 1.0 }
  annotation { tag: "CATEGORICAL" comment: "as billed" comment: '{"unit": "m", "n": 2}' }
}
feature { name: "price" type: FLOAT float_domain { min: 0.1 disallow_nan: true } }
feature { name: "ids" type: INT value_count {} int_domain { max: -1 } lifecycle_stage: BETA }
string_domain { name: "cities" value: "Åre" }
default_environment: "TRAINING"
"""


def as_merlin_reads(column):
    """In the form of expected.json."""
    properties = dict(column.properties)
    if column.is_list:
        properties["value_count"] = {"min": column.value_count.min, "max": column.value_count.max}
    return {
        "dtype": {"string": "str"}.get(column.dtype.name, column.dtype.name),
        "dims": [[dim.min, dim.max] for dim in column.shape.dims] or None,
        "is_list": column.is_list,
        "is_ragged": column.is_ragged,
        "tags": sorted(column.tags),
        "properties": properties,
    }


@pytest.mark.parametrize("name", PUBLIC)
def test_public_schemas_read_as_merlin_reads_them(corpus, name, tmp_path):
    folder = corpus / "schemas" / name
    expected = json.loads((folder / "expected.json").read_text())
    schema = ma.Schema.read(folder / expected["file"])
    assert schema == ma.Schema.read(folder)
    assert schema.column_names == list(expected["columns"])
    for column in schema:
        want = expected["columns"][column.name]
        if "max" not in column.properties.get("domain", ["max"]):  # which Merlin makes 0
            assert want["properties"]["domain"].pop("max") == 0
        assert as_merlin_reads(column) == want
    for format in FILES:
        assert exactly(ma.Schema.read(schema.write(tmp_path / format, format))) == exactly(schema)


@pytest.mark.parametrize("name", ["clicks", "fixed_and_dtypes", "partitioned", "ragged"])
def test_nvtabular_schemas(name):
    columns = json.loads((NVTABULAR / name / "expected.json").read_text())["columns"]
    for file in (".merlin/schema.json", "schema.pbtxt"):
        schema = ma.Schema.read(NVTABULAR / name / "data" / file)
        assert {c.name: as_merlin_reads(c) for c in schema} == {
            k: x["merlin"] for k, x in columns.items()
        }


def test_a_folder_with_data_has_the_dtypes_that_merlin_lost():
    schema = ma.Schema.read(NVTABULAR / "fixed_and_dtypes" / "data")
    dtypes = [
        "int64",
        "float32",
        "int8",
        "uint8",
        "uint32",
        "uint64",
        "bool",
        "string",
        "timestamp[us]",
    ]
    assert [column.dtype.name for column in schema] == dtypes
    assert schema["hist"].shape == (None, 5)
    sizes = ma.Schema.read(NVTABULAR / "clicks" / "data")["C1"].properties["embedding_sizes"]
    assert repr(sorted(sizes.items())) == "[('cardinality', 23), ('dimension', 16)]"


def test_a_workflow_graph():
    saved = ma.Schema.read(NVTABULAR / "clicks" / "workflow_head")
    assert saved == ma.Schema.read(NVTABULAR / "clicks" / "data")
    other = ma.Schema.read(NVTABULAR / "fixed_and_dtypes" / "workflow_head" / "graph.json")
    assert [other[name].dtype.name for name in ("u8", "s", "when")] == [
        "uint8",
        "unknown",
        "timestamp[ns]",
    ]
    assert other["hist"] == ma.ColumnSchema("hist", dtype="int64", dims=(None, 5), tags="list")


class Trap:
    def __reduce__(self):
        return pytest.fail, ("The pickle was loaded",)


@pytest.mark.parametrize("protocol", [0, 5])
def test_a_pickle_is_never_loaded(tmp_path, protocol):
    (tmp_path / "workflow.pkl").write_bytes(pickle.dumps(Trap(), protocol))
    for path in (tmp_path, tmp_path / "workflow.pkl"):
        with pytest.raises(ma.SchemaError, match=r"pickle.*folder of the data"):
            ma.Schema.read(path)


@pytest.mark.parametrize("format", FILES)
@given(schema=stored.schemas())
def test_any_schema_survives(schema, format, tmp_path_factory):
    path = schema.write(tmp_path_factory.mktemp("schema"), format)
    assert exactly(ma.Schema.read(path)) == exactly(schema)
    if format == "pbtxt":
        features = text_format.Parse(path.read_text(), schema_pb2.Schema()).feature
        assert [feature.name for feature in features] == schema.column_names
    else:
        document = json.loads(path.read_text(), parse_constant=pytest.fail)
        assert format == "merlin-json" or not list(SPECIFICATION.iter_errors(document))


@pytest.mark.parametrize("format", FILES)
def test_files_of_format_1_still_read(format):
    assert exactly(ma.Schema.read(FORMAT_1 / FILES[format])) == exactly(stored.table().schema)


@pytest.mark.parametrize("name", ["clicks", "movie_ratings", "event_sequences"])
def test_the_example_schemas(name, tmp_path):
    path = ROOT / "schemas" / f"{name}.json"
    SPECIFICATION.validate(json.loads(path.read_text()))
    assert ma.Schema.read(path).write(tmp_path).read_text() == path.read_text()


def test_a_hand_written_file(tmp_path):
    (tmp_path / "by hand").write_text(HAND_WRITTEN, encoding="utf-8")
    assert list(ma.Schema.read(tmp_path / "by hand")) == [
        ma.ColumnSchema(
            "city", dtype="string", tags="categorical", properties={"unit": "m", "n": 2}
        ),
        ma.ColumnSchema("price", dtype="float64", properties={"domain": {"min": 0.1}}),
        ma.ColumnSchema(
            "ids", dtype="int64", dims=(None, None), properties={"domain": {"max": -1}}
        ),
    ]


def test_fields_that_we_do_not_model_survive(tmp_path):
    (tmp_path / "first").write_text(HAND_WRITTEN, encoding="utf-8")
    schema = ma.Schema.read(tmp_path / "first").select("ids", "city", "price")
    schema += ma.Schema([ma.ColumnSchema("price", tags="continuous")])
    for format in ("native", "merlin-json"):
        schema = ma.Schema.read(schema.write(tmp_path / format, format))
    data = {"city": ["Åre"], "price": [1.0], "ids": [[-1]]}
    schema = ma.Schema.read(ma.write_parquet(data, tmp_path / "a.parquet", schema=schema))
    text = pickle.loads(pickle.dumps(schema)).write(tmp_path / "last.pbtxt").read_text()
    whole = text_format.Parse(text, schema_pb2.Schema())
    city, price, ids = whole.feature
    assert (city.domain, city.presence.min_fraction, city.annotation.comment) == (
        "cities",
        1,
        ["as billed"],
    )
    assert (price.float_domain.disallow_nan, ids.lifecycle_stage) == (True, schema_pb2.BETA)
    assert (whole.string_domain[0].value, whole.default_environment) == (["Åre"], ["TRAINING"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("format", FILES)
def test_saved_on_windows(format, encoding, tmp_path):
    text = (FORMAT_1 / FILES[format]).read_text()
    if format != "pbtxt":
        text = json.dumps(json.loads(text), indent="\t", sort_keys=True, ensure_ascii=False)
    (tmp_path / "schema.txt").write_text(f"\n{text}\n\n", encoding=encoding, newline="\r\n")
    assert exactly(ma.Schema.read(tmp_path / "schema.txt")) == exactly(stored.table().schema)


def test_whole_numbers_may_have_a_point(tmp_path):
    text = native(name="a", dims=[None, 2.0, {"max": 3.0}]).replace(": 1,", ": 1.0,")
    (tmp_path / "a").write_text(text)
    assert ma.Schema.read(tmp_path / "a")["a"].shape == (None, 2, (0, 3))


def test_json_as_protobuf_itself_writes_it(tmp_path):
    path = NVTABULAR / "ragged" / "data" / "schema.pbtxt"
    message = text_format.Parse(path.read_text(), schema_pb2.Schema())
    (tmp_path / "a").write_text(
        json_format.MessageToJson(message, preserving_proto_field_name=True)
    )
    assert ma.Schema.read(tmp_path / "a") == ma.Schema.read(path)


def test_what_merlin_changed_beats_what_we_noted(tmp_path):
    column = ma.ColumnSchema(
        "a", dtype="uint8", dims=(None,), properties={"n": 2**60 + 1, "x": 1.0, "y": 1}
    )
    path = ma.Schema([column]).write(tmp_path, "merlin-json")
    document = json.loads(path.read_text())
    [extra] = document["feature"][0]["annotation"]["extraMetadata"]
    extra |= {"dtype_item_size": 32.0, "x": 2.5}
    del extra["y"]
    path.write_text(json.dumps(document))
    expected = ma.ColumnSchema(
        "a", dtype="int32", dims=(None,), properties={"n": 2**60 + 1, "x": 2.5}
    )
    assert ma.Schema.read(path).first == expected


def native(**column):
    return json.dumps({"format": "merlin-arrow-schema", "version": 1, "columns": [column]})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ('{"format": "merlin-arrow-schema", "version": 2, "new": 1}', "version 2.*upgrade"),
        ('{"format": "merlin-arrow-schema", "version": 1}', "lacks the key 'columns'"),
        (native(name="a", dtpye="int8"), "unknown key 'dtpye'"),
        (native(name="a", dtype="int9"), "'int9'.*column 'a'"),
        (native(name="a", dims=[None, {"min": 3, "max": 2}]), "greater than its max"),
        (native(name="a", tags="target"), "where a list belongs"),
        (native(name="a", parents=[{"field": "b"}]), "groups around 'a'"),
        ('{"feature": [{"name": "a"},,]}', "line 1 column 28"),
        ('{"feature": [{"name": "a", "valuecount": {}}]}', "valuecount"),
        ('{"feature": [{"name": "a", "type": "INTEGER"}]}', "INTEGER"),
        ('{"feature": [{"name": "a"}, {"name": "a", "type": "INT"}]}', "Two columns are named 'a'"),
        ('{"feature": [3]}', "cannot be read"),
        ('{"feature": [{"type": "INT"}]}', "has no name"),
        ('[{"name": "a", "type": "STRING"}]', "not a schema"),
        ('{"format_version": 2, "output_node_id": 0}', "format version 2"),
        ('feature {\n name: "a"\n value_count { min: 3 max: 2 } }', "greater than its max"),
        ('feature {\n name: "a" typo: 1 }', r"2:\d+.*typo"),
        ('feature { name: "é" }'.encode("cp1252"), "UTF-8"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_damaged_file_is_named_with_the_cause(text, cause, tmp_path):
    (tmp_path / "broken").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(ma.SchemaError, match=cause) as raised:
        ma.Schema.read(tmp_path / "broken")
    assert str(tmp_path / "broken") in str(raised.value)


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(schemas.MOST_BYTES + 1)
    with pytest.raises(ma.SchemaError, match="256 MiB"):
        ma.Schema.read(tmp_path / "huge")


def test_where_a_schema_is_written(tmp_path):
    schema = stored.table().schema
    paths = [schema.write(tmp_path, format).relative_to(tmp_path).as_posix() for format in FILES]
    assert paths == ["schema.json", ".merlin/schema.json", "schema.pbtxt"]
    assert "feature {" in schema.write(tmp_path / "new" / "a.pbtxt").read_text()
    assert '"feature"' in schema.write(tmp_path / ".merlin" / "schema.json").read_text()
    data = ma.write_parquet({"a": [1]}, tmp_path / "a.parquet")
    with pytest.raises(FileExistsError, match="no schema"):
        schema.write(data)
    assert pq.read_table(data).to_pylist() == [{"a": 1}]
    graph = shutil.copy(NVTABULAR / "clicks" / "workflow_head" / "graph.json", tmp_path)
    with pytest.raises(FileExistsError, match="no schema"):
        schema.write(graph)
    with pytest.raises(ValueError, match="format must be"):
        schema.write(tmp_path, "yaml")
    with pytest.raises(FileNotFoundError):
        ma.Schema.read(tmp_path / "missing")

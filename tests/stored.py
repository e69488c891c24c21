"""What the files in tests/data/format-1 hold, and strategies for any schema."""

import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

import merlin_arrow as ma
from merlin_arrow.schema import Dimension
from tests import samples
from tests.support import ROOT

FORMAT_1 = ROOT / "tests" / "data" / "format-1"
NVTABULAR = ROOT / "tests" / "data" / "nvtabular"
FILES = {"native": "schema.json", "merlin-json": "merlin.json", "pbtxt": "schema.pbtxt"}

ROWS = {
    "item": pa.array([2**64 - 1, 3], pa.uint64()),
    "history": [[1, 2], [3]],
    "embedding": np.array([[0.5, -1], [2, 4]], np.float32),
    "seen": pa.array([datetime.datetime(2020, 1, 1), None], pa.timestamp("s")),
    "price": [Decimal("1.25"), None],
    "flag": [True, False],
    "pair": [np.array([1, 2], np.int8), np.array([0.25, 0.5])],
    "user": [{"city": "Åre"}, None],
}
DECLARED = [
    ma.ColumnSchema("item", tags=["item_id", "categorical"], properties={"domain": {"min": 1}}),
    ma.ColumnSchema("history", dims=(None, (1, 50)), tags=["sequence", "Mine"]),
    ma.ColumnSchema("embedding", dtype="bfloat16", tags="embedding"),
    ma.ColumnSchema("pair.1", properties={"domain": {"min": 0.1, "max": 1e300, "name": "é"}}),
    ma.ColumnSchema("flag", properties={"$n": [2**70, 1.0, float("inf"), None, {"is_list": "x"}]}),
]


def table():
    return ma.table(ROWS, DECLARED, nested=True)


def exactly(schema):
    """All that a schema holds, in a form where 1, 1.0 and True differ and NaN equals NaN."""

    def typed(value):
        if isinstance(value, dict):
            return {key: typed(item) for key, item in value.items()}
        return list(map(typed, value)) if isinstance(value, list) else repr(value)

    return [
        (c.name, c.dtype, c.shape.dims, c.tags, typed(c.properties), c.parents, c.root_kind)
        for c in schema
    ]


DTYPES = [*samples.LEAVES, "bfloat16", "unknown", "date64", pa.binary(3), pa.timestamp("s", "UTC")]
SIZES = st.integers(0, 9)
DIMENSIONS = st.one_of(
    st.none(),
    SIZES,
    st.tuples(SIZES, st.none() | st.integers(9, 2**40)),
    st.just(Dimension(is_uniform=True)),
)
KEYS = st.text(max_size=4) | st.sampled_from(
    ["$float", "_dims", "is_list", "@type", "merlin_arrow"]
)
NUMBERS = st.integers() | st.floats() | st.integers(-(2**80), 2**80)
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    NUMBERS,
    st.text(max_size=5),
    st.floats(width=32).map(np.float32),
    st.integers(0, 2**64 - 1).map(np.uint64),
)
VALUES = st.recursive(
    SCALARS, lambda x: st.lists(x, max_size=3) | st.dictionaries(KEYS, x, max_size=3), max_leaves=5
)
TAGS = st.sampled_from(["item_id", "categorical", "LIST", "Tags.USER", "target", "my tag", "é"])


@st.composite
def columns(draw, name):
    properties = draw(st.dictionaries(KEYS, VALUES, max_size=3))
    if draw(st.booleans()):
        ends = sorted(draw(st.lists(NUMBERS.filter(lambda x: x == x), min_size=2, max_size=2)))
        domain = {"min": ends[0], "max": ends[1], "name": draw(st.text(max_size=3))}
        properties["domain"] = {key: x for key, x in domain.items() if draw(st.booleans())}
    return ma.ColumnSchema(
        name,
        dtype=draw(st.sampled_from(DTYPES)),
        dims=draw(st.lists(DIMENSIONS, max_size=4)),
        tags=draw(st.lists(TAGS, max_size=3)),
        properties=properties,
    )


@st.composite
def schemas(draw):
    names = draw(st.lists(st.text(max_size=5), max_size=3, unique=True))
    return ma.Schema([draw(columns(name)) for name in names])

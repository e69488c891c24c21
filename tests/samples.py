"""Arrow arrays of every layout: a fixed list, and a strategy for any nesting of them."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

NUMBERS = [pa.type_for_alias(f"{kind}{n}") for kind in ("int", "uint") for n in (8, 16, 32, 64)]
NUMBERS += [pa.float16(), pa.float32(), pa.float64()]
TIMES = [pa.timestamp("us"), pa.timestamp("ns", "Europe/Paris"), pa.date32(), pa.duration("ms")]
TIMES += [pa.time32("ms"), pa.time64("ns")]
TEXT = [pa.string(), pa.large_string(), pa.string_view()]
BYTES = [pa.binary(), pa.large_binary(), pa.binary_view()]
LISTS = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view]
RECORD = pa.struct({"n": pa.int32(), "words": pa.list_(pa.string())})


def _null_over_values():
    """Null rows that span values, as polars makes them."""
    absent = pa.array([False, True, False, True, False])
    return pa.ListArray.from_arrays([0, 2, 4, 5, 7, 9], np.arange(9), mask=absent)


def _null_struct_over_lists():
    absent = pa.array([False, True, False, False, True])
    return pa.StructArray.from_arrays([pa.array([[1], [2, 3], [], [4], [5]])], ["a"], mask=absent)


SAMPLES = {
    **{str(kind): pa.array([1, None, 0, 100, 7]).cast(kind) for kind in NUMBERS},
    **{str(kind): pa.array([1, None, 0, 1000, 7], kind) for kind in TIMES},
    **{str(kind): pa.array(["a", None, "", "é" * 20, "z"], kind) for kind in TEXT},
    **{str(kind): pa.array([b"\xff", None, b"", b"\0" * 20, b"z"], kind) for kind in BYTES},
    **{f.__name__: pa.array([[1], None, [], [2, None], [3]], f(pa.int64())) for f in LISTS},
    "date64": pa.array([0, None, 86_400_000, 0, 0], pa.date64()),
    "bool": pa.array([True, None, False, True, True]),
    "null": pa.nulls(5),
    "decimal": pa.array([Decimal("1.25"), None, Decimal("-3"), 0, 1], pa.decimal128(7, 2)),
    "decimal256": pa.array([Decimal(10**40), None, 1, 2, 3], pa.decimal256(50, 0)),
    "fixed binary": pa.array([b"ab", None, b"c\0", b"ef", b"gh"], pa.binary(2)),
    "uuid": pa.array([bytes(16), None, b"a" * 16, b"b" * 16, b"c" * 16], pa.uuid()),
    "dictionary": pa.array(["b", None, "a", "b", "a"]).dictionary_encode(),
    "dictionary of ints": pa.array([9, None, 7, 9, 9]).dictionary_encode(),
    "dictionary of views": pa.DictionaryArray.from_arrays(
        [1, None, 0, 1, 2], pa.array(["a", "b", None], pa.string_view())
    ),
    "run-end": pa.RunEndEncodedArray.from_arrays([2, 3, 5], [7, None, 9]),
    "fixed": pa.array([None, [1, 2], [None, 4], None, [5, 6]], pa.list_(pa.float32(), 2)),
    "fixed of nothing": pa.array([[], None, [], [], []], pa.list_(pa.int8(), 0)),
    "fixed strings": pa.array(
        [["a", None], None, ["b", "c"], ["", "d"], None], pa.list_(pa.string(), 2)
    ),
    "fixed of lists": pa.array(
        [[[1], []], None, [None, [2, 3]], [[4], [5]], [[], []]], pa.list_(pa.list_(pa.int16()), 2)
    ),
    "list of fixed": pa.array(
        [[[1, 2]], [], None, [[3, None], None], [[5, 6]]], pa.list_(pa.list_(pa.float32(), 2))
    ),
    "three deep": pa.array([[[[1], []], None], [], None, [[[2, None]]], [[None]]]),
    "list of bools": pa.array([[True] * 9, None, [], [False, None], [True]]),
    "list of nulls": pa.array([[], [None], None, [None, None], []]),
    "null over values": _null_over_values(),
    "overlapping views": pa.ListViewArray.from_arrays(
        [3, 0, 1, 9, 0], [2, 4, 2, 0, 1], np.arange(9)
    ),
    "struct": pa.array(
        [{"n": 1, "words": ["a"]}, None, {}, {"words": [None]}, {"n": 2, "words": []}], RECORD
    ),
    "null struct over lists": _null_struct_over_lists(),
    "list of structs": pa.array(
        [[{"n": 1}, None], None, [], [{"words": ["a"]}], [{}]], pa.list_(RECORD)
    ),
    "struct of structs": pa.array([{"a": {"b": 1}}, {"a": None}, None, {"a": {"b": None}}, {}]),
    "map": pa.array(
        [[("a", 1), ("b", None)], None, [], [("c", 3)], [("a", 4)]],
        pa.map_(pa.string(), pa.int32()),
    ),
    "map of maps": pa.array(
        [[(1, [(2, True)])], None, [(3, None), (4, [])], [], [(5, [(6, None)])]],
        pa.map_(pa.int8(), pa.map_(pa.int16(), pa.bool_())),
    ),
}


def _leaf_values(kind):
    if pa.types.is_integer(kind):
        limits = np.iinfo(kind.to_pandas_dtype())
        return st.integers(limits.min, limits.max)
    if pa.types.is_floating(kind):
        return st.floats(width=kind.bit_width)
    if pa.types.is_temporal(kind):
        return st.integers(0, 10**6)
    if pa.types.is_decimal(kind):
        return st.decimals(-999, 999, places=2)
    if kind in TEXT or pa.types.is_dictionary(kind):
        return st.text(max_size=15)
    return {pa.bool_(): st.booleans(), pa.null(): st.none()}.get(kind, st.binary(max_size=15))


def values(kind):
    if pa.types.is_map(kind):
        present = st.lists(
            st.tuples(_leaf_values(kind.key_type), values(kind.item_type)), max_size=3
        )
    elif pa.types.is_struct(kind):
        present = st.fixed_dictionaries({field.name: values(field.type) for field in kind})
    elif pa.types.is_fixed_size_list(kind):
        present = st.lists(
            values(kind.value_type), min_size=kind.list_size, max_size=kind.list_size
        )
    elif pa.types.is_nested(kind):
        present = st.lists(values(kind.value_type), max_size=3)
    else:
        present = _leaf_values(kind)
    return st.integers(0, 4).flatmap(lambda roll: st.none() if roll == 4 else present)


LEAVES = [*NUMBERS, *TIMES, *TEXT, *BYTES, pa.null(), pa.bool_(), pa.decimal128(7, 2)]


@st.composite
def types(draw, leaves=LEAVES, forms=("list", "fixed", "struct", "map"), lists=LISTS, depth=3):
    form = draw(st.sampled_from([*forms, "leaf"])) if depth else "leaf"
    inner = types(leaves, forms, lists, depth - 1)
    if form == "list":
        return draw(st.sampled_from(lists))(draw(inner))
    if form == "fixed":
        return pa.list_(draw(inner), draw(st.sampled_from([1, 2, 5])))
    if form == "struct":
        return pa.struct({"a": draw(inner), "b": draw(inner)})
    if form == "map":
        return pa.map_(draw(st.sampled_from([pa.string(), pa.int32()])), draw(inner))
    return draw(st.sampled_from(leaves))


@st.composite
def arrays(draw, kinds=None):
    """A chunked array whose chunks are slices, possibly empty."""
    kind = draw(types() if kinds is None else kinds)
    chunks = []
    for _ in range(draw(st.integers(0, 3))):
        whole = pa.array(draw(st.lists(values(kind), max_size=6)), kind)
        start = draw(st.integers(0, len(whole)))
        chunks.append(whole.slice(start, draw(st.integers(0, 6))))
    return pa.chunked_array(chunks, kind)

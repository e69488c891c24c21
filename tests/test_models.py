"""Tables as the container of features inside models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.utils import _pytree

import merlin_arrow as ma
from tests.support import lists

SCHEMA = [ma.ColumnSchema("x", tags="continuous", properties={"domain": {"min": 0, "max": 9}})]
COMPILERS = {
    "jax": jax.jit,
    "tensorflow": tf.function,
    "torch": lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
}
VERBS = {
    "identity": lambda t: t,
    "select": lambda t: t.select("h", tags="continuous"),
    "drop and rename": lambda t: t.drop("x").rename({"g": "group"}),
    "group": lambda t: t.group("g"),
    "take": lambda t: t.drop("h").take([2, 0]),
    "slice": lambda t: t.drop("h").slice(1),
    "concat": lambda t: ma.concat([t, t]),
    "pad": lambda t: t.pad({"h": 4}, value=-1, mask=True).take(t["i"].values),
    "truncate": lambda t: t.pad({"h": 2}, side="left", truncate="keep_last"),
    "fill": lambda t: t.fill_null({"g.n": 7, "x": 8}).cast({"g.n": "int32"}),
    "with_columns": lambda t: t.with_columns(y=t["x"].values * 2),
    "construct": lambda t: ma.table(t.select("x", "h").to_dict()),
    "stack": lambda t: ma.table(t.drop("h").to_dict(mask="g.n", stack={"s": ["x", "g.n"]})),
}


def features(backend, lengths=(2, 0, 3)):
    offsets = np.cumsum([0, *lengths])
    nullable = np.ma.masked_equal(np.arange(len(lengths), dtype=np.int16), 1)
    columns = {
        "x": np.ma.masked_equal(np.arange(len(lengths), dtype=np.float32), 2),
        "i": np.arange(len(lengths), dtype=np.int32)[::-1],
        "h": (np.arange(offsets[-1] * 2, dtype=np.float32).reshape(-1, 2), offsets),
        "g": {"n": nullable},
    }
    return ma.table(columns, SCHEMA).fill_null({"x": 5}).to(backend)


@pytest.fixture(params=COMPILERS)
def framework(request):
    torch.compiler.reset()
    return request.param


@pytest.mark.parametrize("verb", VERBS)
def test_verbs_give_the_same_compiled(verb, framework):
    compiled = COMPILERS[framework](VERBS[verb])
    for lengths in ((2, 0, 3), (1, 4, 1, 2)):
        result, expected = (
            compiled(features(framework, lengths)),
            VERBS[verb](features("numpy", lengths)),
        )
        assert (result.schema, result.to_pylist()) == (expected.schema, expected.to_pylist())
        assert {column.backend for column in result.columns} == {framework}


@pytest.mark.parametrize("name", ["x", "h", "g"])
def test_a_column_passes_through_too(name, framework):
    column = features(framework)[name]
    result = COMPILERS[framework](lambda given: given)(column)
    assert (result.schema, result.to_pylist()) == (column.schema, column.to_pylist())


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_new_row_lengths_are_not_traced_again(framework):
    seen = []

    def lengths(table):
        seen.append((table.schema["x"].tags, repr(table)))
        return table["h"].offsets[1:] - table["h"].offsets[:-1]

    compiled = COMPILERS[framework](lengths)
    for given in ([2, 0, 3], [1, 3, 1]):
        assert np.asarray(compiled(features(framework, given))).tolist() == given
    [(tags, text)] = seen
    assert (tags, "traced" in text) == ({"continuous"}, True)


def test_tensorflow_traces_unknown_numbers_of_rows():
    @tf.function(reduce_retracing=True)
    def model(table):
        shapes.append(table["x"].shape.as_tuple)
        both = ma.concat([table, table.take([1, 0])]).with_columns(
            y=tf.concat([table["x"].values, [0, 0]], 0)
        )
        return both.filter(both["x"].values > 0).pad({"h": 5})

    shapes = []
    for lengths in ((1, 2), (2, 0, 3), (1, 1, 1, 4)):
        table = features("tensorflow", lengths)
        assert model(table).to_pylist() == model.python_function(table).to_pylist()
    assert shapes == [(2,), (2,), (None,), (3,), (4,)]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t: t.pad({"h": 2}), "h.+ has a list longer than 2"),
        (lambda t: t.drop("h").take(t["i"].values + 1), "out of range|is not in"),
        (lambda t: ma.table({"r": (t["x"].values, t["i"].values)}), "offsets of .+r.+ are wrong"),
        (lambda t: t.select("g").to_dict(), "g.n.+ has a null"),
        (lambda t: ma.table({"x": t["x"].values * 1e6}).cast("float16"), "float16 cannot"),
    ],
)
def test_checks_hold_in_compiled_code(function, message, framework):
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(COMPILERS[framework](function)(features(framework)))


def test_what_jit_cannot_do_is_explained():
    with pytest.raises(ma.ConversionError, match="cannot be checked while tracing"):
        jax.jit(lambda t: t.cast({"i": "int8"}))(features("jax"))
    with pytest.raises(ma.ConversionError, match="Pad ragged columns"):
        jax.jit(lambda t: t.take([0]))(features("jax"))
    with pytest.raises(ma.ConversionError, match=r"'s' is string.*Drop it"):
        jax.jit(lambda t: t)(ma.table({"s": ["a"]}))
    with pytest.raises(ma.ConversionError, match="'id' holds 4294967301"):
        jax.jit(lambda t: t)(ma.table({"id": [2**32 + 5]}))


def gradient(framework, loss, host):
    if framework == "jax":
        return jax.grad(loss)(jnp.array(host))
    if framework == "torch":
        weights = torch.tensor(host, requires_grad=True)
        return torch.autograd.grad(loss(weights), weights)[0]
    weights = tf.Variable(host)
    with tf.GradientTape() as tape:
        value = loss(weights)
    return tf.convert_to_tensor(tape.gradient(value, weights))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients_flow(framework, is_compiled):
    def loss(weights):
        table = ma.table({"h": (weights, [0, 3, 3, 5]), "unused": weights[:3]}).select("h")
        table = ma.concat([table, table]) if is_compiled else ma.concat([table, table.take([0, 2])])
        rows = table.pad({"h": 2}, value=9, truncate="keep_last").take([0, 1, 2, 3])["h"].values
        return (tf.reduce_sum if framework == "tensorflow" else type(rows).sum)(rows * rows)

    loss = COMPILERS[framework](loss) if is_compiled else loss
    # The first row is taken twice and the last once; the first value is cut off.
    assert np.asarray(gradient(framework, loss, np.arange(1, 6, dtype="f4"))).tolist() == [
        0,
        8,
        12,
        8,
        10,
    ]


def test_a_gradient_with_respect_to_a_table():
    table = ma.table({"x": jnp.array([1.0, 2.0])}, SCHEMA)
    slopes = jax.grad(lambda t: (t["x"].values ** 2).sum())(table)
    assert (slopes.schema, slopes["x"].to_pylist()) == (table.schema, [2, 4])
    assert jax.vmap(lambda row: row["x"].values + 1)(table).tolist() == [2, 3]


def test_torch_pytrees():
    table = features("torch").with_columns(s=["a", "b", "c"])
    for tree in (table, table["h"], table["g"]):
        leaves, spec = _pytree.tree_flatten(tree)
        back = _pytree.tree_unflatten(leaves, spec)
        assert (type(back), back.schema, back.to_pylist()) == (
            type(tree),
            tree.schema,
            tree.to_pylist(),
        )
    doubled = _pytree.tree_map(lambda x: x.double()[:, None] / 3, table.select("x"))
    assert doubled.schema.first == table.schema["x"].with_dtype("float64").with_shape((None, 1))
    assert doubled["x"].to_pylist()[1] == [1 / 3]


def test_jax_brings_tables_to_the_host():
    table = jax.device_get(features("jax"))
    assert (table["h"].backend, table.to_pylist()) == ("numpy", features("numpy").to_pylist())
    assert table.pad({"h": 3}).take([2])["h"].to_pylist() == features("numpy")["h"].to_pylist()[2:]
    assert ma.table(table.to_arrow()).to_pylist() == table.to_pylist()


def test_torch_devices():
    table = features("numpy")
    for moved in (table.to(torch.device("cpu"), non_blocking=True), table.to("torch").to("cpu")):
        assert (moved["h"].backend, moved.to_pylist()) == ("torch", table.to_pylist())
    for meta in (table.to(torch.device("meta")), table.to("torch", device="meta")):
        assert {x.device.type for x in _pytree.tree_leaves(meta)} == {"meta"}
        assert meta.pad({"h": 4})["h"].values.shape == (3, 4, 2)
    with pytest.raises(ma.CopyError, match="not on meta"):
        table.select("x").to("torch", "meta", copy=False)
    with pytest.raises(ma.BackendUnavailableError, match="cuda:99"):
        table.to(torch.device("cuda:99"))
    with pytest.raises(ValueError, match=r"to_pandas\(\)"):
        table.to("pandas")


def test_pinning_reaches_every_tensor(monkeypatch):
    table = features("torch").with_columns(s=["a", "b", "c"])
    assert lists(table.pin_memory().to_dict(fill=0)) == lists(table.to_dict(fill=0))
    pinned = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda x: pinned.append(x.clone()) or pinned[-1]
    )
    result = torch.utils.data._utils.pin_memory.pin_memory(table)
    tensors = [x for x in _pytree.tree_leaves(result) if torch.is_tensor(x)]
    assert (result.schema, set(map(id, tensors))) == (table.schema, set(map(id, pinned)))


@pytest.mark.slow
def test_inductor_compiles_a_model_over_a_table():
    name = 'h"); \\ é'  # which must stay text in the C++ that inductor writes

    @torch.compile(fullgraph=True)
    def model(table):
        return table.pad({name: 3})[name].values.sum((1, 2)) + table["x"].values

    assert model(features("torch").rename({"h": name})).tolist() == [6, 1, 44]
    with pytest.raises(RuntimeError, match="has a list longer than 3"):
        model(features("torch", (1, 0, 4)).rename({"h": name}))

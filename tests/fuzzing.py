"""Seeded damage to what we parse and import: `python -m tests.fuzzing TARGET FOLDER SEED CASES`.

Each case must be read or raise `ma.Error`. Its number is printed first, to place a crash.
"""

import json
import random
import re
import sys
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import merlin_arrow as ma

ROWS = 40
TABLE = pa.table(
    {
        "id": range(ROWS),
        "x": [None if i % 5 == 0 else i / 2 for i in range(ROWS)],
        "text": [f"w\u00f6rd {i}" for i in range(ROWS)],
        "code": pa.array([str(i % 3) for i in range(ROWS)]).dictionary_encode(),
        "list": [None if i % 7 == 0 else [i] * (i % 4) for i in range(ROWS)],
        "fixed": pa.FixedSizeListArray.from_arrays(np.arange(2.0 * ROWS), 2),
        "record": [{"a": i, "b": [[str(i)]]} for i in range(ROWS)],
    }
)
SCHEMA = ma.Schema(
    [
        ma.ColumnSchema("id", dtype="int64", tags="item_id", properties={"domain": {"max": 99}}),
        ma.ColumnSchema("x", dtype="float64", properties={"domain": {"min": 0.5}, "a": [{"b": 1}]}),
        ma.ColumnSchema("list", dtype="int64", dims=(None, (0, 4)), tags="mine"),
    ]
)
VALUES = [None, True, -1, 0, 1, 2.5, 3.0, 2**31, 10**30, float("nan"), "", "x", "\ud800", [], {}]
VALUES += [[None], [[1]], {"a": 1}, "int8", "list"]


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 4, 8, 64])
        kind = rng.choices(["flip", "fill", "copy", "delete", "cut"], [8, 4, 2, 1, 1])[0]
        if kind == "flip":
            data[at : at + 1] = [x ^ 1 << rng.randrange(8) for x in data[at : at + 1]]
        elif kind == "fill":
            data[at : at + size] = rng.choice([b"\0", b"\xff", b"\x7f", b"9"]) * size
        elif kind == "copy":
            data[at : at + size] = data[rng.randrange(len(data) + 1) :][:size]
        else:
            del data[at : at + size if kind == "delete" else None]
    return bytes(data)


def edited(rng, document):
    """A copy of a JSON document with one value replaced or removed."""
    if not (document and isinstance(document, dict | list)) or rng.random() < 0.1:
        return rng.choice(VALUES)
    copy = document.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = edited(rng, copy[key])
    return copy


def read_fully(dataset):
    """Through the kernels, and into tensors."""
    loader = dataset.shuffle(window=16).batch(ROWS * 100).loader(mask=dataset.schema.column_names)
    assert len(dataset.collect().to_arrow()) == dataset.num_rows
    assert len(list(loader)) == len(loader)
    return dataset.num_rows


def parquet(folder):
    path, samples = folder / "a.parquet", []
    described = ma.table(TABLE, SCHEMA).to_arrow()
    for table, options in ((TABLE, {"store_schema": False}), (described, {})):
        pq.write_table(table, path, compression="none", row_group_size=25, **options)
        samples.append(path.read_bytes())

    def case(rng):
        path.write_bytes(damaged(rng, rng.choice(samples)))
        assert read_fully(ma.read_parquet(path)) == ROWS

    return case


def ipc(folder):
    path, samples, table = folder / "a.arrow", [], ma.table(TABLE, SCHEMA).to_arrow()
    for new in (pa.ipc.new_file, pa.ipc.new_stream):
        with new(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=25)
        samples.append(path.read_bytes())

    def case(rng):
        path.unlink()  # the last case may still have it mapped
        path.write_bytes(damaged(rng, rng.choice(samples)))
        assert read_fully(ma.read_ipc(path)) == ROWS

    return case


def schemas(folder):
    path, formats = folder / "schema", ("native", "merlin-json", "pbtxt")
    samples = [SCHEMA.write(folder / x, x).read_bytes() for x in formats]
    samples.append(json.dumps(json.loads(next(NVTABULAR.rglob("graph.json")).read_text())).encode())

    def case(rng):
        data = rng.choice(samples)
        if rng.random() < 0.3:
            data = damaged(rng, data)
        elif data.startswith(b"{"):
            data = json.dumps(edited(rng, json.loads(data))).encode()
        else:
            value = rng.choice(list(re.finditer(rb"(?<=: ).*", data)))
            data = (
                data[: value.start()]
                + json.dumps(rng.choice(VALUES)).encode()
                + data[value.end() :]
            )
        path.write_bytes(data)
        schema = ma.Schema.read(path)
        repr(schema), hash(schema), schema._repr_html_()
        (folder / "copy").unlink(missing_ok=True)
        schema.write(folder / "copy", rng.choice(formats))
        ma.table(TABLE, schema.select_by_name(set(schema.column_names) & {"id", "x", "list"}))

    return case


def state(folder):
    dataset = ma.dataset(TABLE.select(["id"])).shuffle()
    first, loader = dataset.shard(0, 2).batch(3).loader(), dataset.batch(4).loader()
    loader.load_state_dict(first.state_dict(steps=2))
    saved = loader.state_dict(steps=1)

    def rest(state):
        loader.load_state_dict(state)
        return [batch["id"].tolist() for batch in loader]

    expected = rest(saved)

    def case(rng):
        assert rest(edited(rng, saved)) == expected

    return case


def cache(folder):
    path, dataset = folder / "cache", ma.dataset(TABLE)
    expected = dataset.cache(path).collect().to_pylist()
    sample = path.read_bytes()

    def case(rng):
        path.unlink()
        path.write_bytes(damaged(rng, sample))
        try:
            assert dataset.cache(path).collect().to_pylist() == expected
        except FileExistsError:
            assert b"merlin_arrow.cache" not in path.read_bytes()
            raise ma.DataError("It is no longer known for a cache") from None

    return case


def vocabulary(folder):
    stored = sorted(NVTABULAR.rglob("unique.*.parquet"))[0]
    ours = ma.Vocabulary.fit(TABLE, "text").write(folder).read_bytes()
    summary = stored.with_name(stored.name.replace("unique.", "meta."))

    def case(rng):
        files = {"unique": rng.choice([ours, stored.read_bytes()]), "meta": summary.read_bytes()}
        name = rng.choice(["unique", "unique", "meta"])
        for kind, data in (files | {name: damaged(rng, files[name])}).items():
            (folder / f"{kind}.a.parquet").write_bytes(data)
        found = ma.Vocabulary.read(folder / "unique.a.parquet")
        assert found.decode(found.encode(found.values)).to_pylist() == found.values.to_pylist()

    return case


def arrow(folder):
    """Arrays whose offsets, sizes or indices are wrong, as a faulty producer would give them."""
    lists, words = [[1], [], None, [2, 3]] * 3, ["a", "", None, "a rather long word"] * 3
    kinds = (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)
    makers = [lambda kind=kind: pa.array(lists, kind(pa.int64())) for kind in kinds]
    kinds = (pa.string(), pa.large_binary(), pa.string_view())
    makers += [lambda kind=kind: pa.array(words, kind) for kind in kinds]
    makers += [
        lambda: pa.array([[word] for word in words]),
        lambda: pa.array(words).dictionary_encode(),
        lambda: pa.compute.run_end_encode(pa.array(words)),
        lambda: pa.array([[("a", 1)], []] * 6, pa.map_(pa.string(), pa.int8())),
    ]

    def case(rng):
        array = rng.choice(makers)()
        buffer = rng.choice([x for x in array.buffers()[1:] if x and x.size >= 16 and x.is_mutable])
        numbers = np.frombuffer(buffer, np.int32, buffer.size // 4)
        numbers[rng.randrange(len(numbers))] = rng.choice([0, 1, 5, 99, 2**30, -(2**31)])
        table = ma.table({"a": array[rng.choice([0, 0, 3]) :]})
        table.take([2, 0, 1]).to_arrow().validate()
        read_fully(ma.dataset(table))

    return case


def python(folder):
    """Rows, offsets and indices, as people type them."""
    rows = [{"a": 1, "b": [[1.5], []], "c": {"d": "x"}}, {"a": 2, "b": [], "c": None}]
    flat = {"a__values": [1, 2, 3], "a__offsets": [0, 1, 3], "b": [[1], [2]]}

    def case(rng):
        table = ma.table(edited(rng, rng.choice([rows, flat])), nested=rng.random() < 0.2)
        table.to_arrow().validate(full=True)
        with suppress(IndexError):
            table.take(rng.choices([0, 0, 1, -1, 2, -3, 2**40], k=2)).to_arrow().validate(full=True)

    return case


NVTABULAR = Path(__file__).parent / "data" / "nvtabular"
TARGETS = {x.__name__: x for x in (parquet, ipc, schemas, state, cache, vocabulary, arrow, python)}


def main(target, folder, seed, cases):
    case, outcomes = TARGETS[target](Path(folder)), Counter()
    for number in range(int(seed), int(seed) + int(cases)):
        print(number, flush=True)
        try:
            case(random.Random(number))
            outcomes["read"] += 1
        except ma.Error:
            outcomes["refused"] += 1
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            print(
                f"{number}: {Path(place.filename).name}:{place.lineno}: {error!a:.200}",
                file=sys.stderr,
            )
            outcomes["failed"] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])

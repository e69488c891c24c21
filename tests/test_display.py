import copy
import pickle
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import merlin_arrow as ma
from tests import samples
from tests.oracle import rows_of


def test_a_table_prints_its_columns():
    data = {"id": torch.arange(1000), "h": [[0.5, None], None] * 500, "city": ["Oslo"] * 1000}
    table = ma.table(data, [ma.ColumnSchema("id", tags="item_id")])
    assert repr(table).splitlines() == [
        "Table of 1,000 rows and 3 columns",
        "  id    int64    (None,)       torch  id,item  0, 1, 2, 3, ...",
        "  h     float64  (None, None)  numpy           [0.5, None], None, [0.5, None], None, ...",
        "  city  string   (None,)       numpy           'Oslo', 'Oslo', 'Oslo', 'Oslo', ...",
    ]
    assert (
        repr(table.slice(0, 1)["h"])
        == "Column of 1 row\n  h  float64  (None, None)  numpy  [0.5, None]"
    )


def test_wide_tables_and_long_rows_print_briefly():
    table = ma.table({f"c{i}": np.zeros((2, 1000)) for i in range(500)})
    assert (len(repr(table)) < 8000, repr(table).endswith("(440 more)")) == (True, True)


def test_names_and_values_stay_text():
    text = "<script>alert(1)</script>&"
    schema = [ma.ColumnSchema(text, tags=text, properties={text: text})]
    table = ma.table({text: [text], "\x1b[2J": ["\x1b[2J"]}, schema)
    for shown in (table, table[text], table.schema):
        page = ElementTree.fromstring(shown._repr_html_().replace("\x1b", ""))
        assert {element.tag for element in page.iter()} == {
            "table",
            "caption",
            "thead",
            "tbody",
            "tr",
            "th",
            "td",
        }
        assert page.find("tbody/tr/td").text == text
        assert "\x1b" not in repr(shown)


@pytest.mark.parametrize("name", samples.SAMPLES)
def test_every_sample_prints_and_pickles(name, backend):
    table = ma.table({"x": samples.SAMPLES[name]}).to(backend)
    assert repr(table).startswith("Table of 5 rows")
    for original in (table, table["x"]):
        for back in (pickle.loads(pickle.dumps(original)), copy.deepcopy(original)):
            assert (back.schema, repr(back)) == (original.schema, repr(original))
            assert rows_of(back.to_arrow()) == rows_of(original.to_arrow())

"""A framework that another package adds, and life without the optional ones."""

import pickle
import textwrap

import pytest
import torch

import merlin_arrow as ma
from tests.support import run_python

pytestmark = pytest.mark.slow

FRAMEWORK = """
class Tensor:
    def __init__(self, host):
        self.host, self.shape, self.dtype = host, host.shape, host.dtype
"""
PLUGIN = """
import merlin_arrow as ma

class ToyBackend(ma.Backend):
    name, module = "toy", "toy_framework"

    def owns(self, array):
        return isinstance(array, self.lib.Tensor)

    def to_numpy(self, array):
        return array.host

    def from_numpy(self, host):
        return self.lib.Tensor(host)
"""
BLOCK = """
import sys
from importlib.machinery import PathFinder
class Without(PathFinder):
    @classmethod
    def find_spec(cls, name, *args):
        absent = name in ("torch", "tensorflow", "jax", "pandas", "ml_dtypes")
        return None if absent else PathFinder.find_spec(name, *args)
sys.meta_path[sys.meta_path.index(PathFinder)] = Without
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    (tmp_path / "toy_framework.py").write_text(FRAMEWORK)
    (tmp_path / "toy_plugin.py").write_text(PLUGIN)
    info = tmp_path / "toy_plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-plugin\nVersion: 1.0\n")
    entries = "[merlin_arrow.backends]\ntoy = toy_plugin:ToyBackend\nbroken = no_such_module:X\n"
    (info / "entry_points.txt").write_text(entries)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return tmp_path


def test_a_backend_is_found_by_name(plugin):
    code = """
    import sys, pickle, pyarrow.parquet as pq, merlin_arrow as ma
    print("toy" in ma.available_backends(), "toy_framework" in sys.modules)
    table = ma.table({"h": [[1, None], [], [3]], "s": ["a", "b", "c"]}).to("toy")
    table = ma.concat([table, table.take([0])]).filter([False, False, True, True]).fill_null(2)
    table = pickle.loads(pickle.dumps(table.cast({"h": "int8"}).pad({"h": 2}, mask=True)[:2]))
    rows = table.to_pandas()["h"].tolist()
    print(type(table.to_dict()["h"]).__module__, rows, repr(table).count("toy"))
    pq.write_table(table.to_arrow(), sys.argv[1])
    loader = ma.read_parquet(sys.argv[1]).batch(1).loader("toy")
    print([batch["h"].host.tolist() for batch in loader])
    try:
        table.to("broken")
    except ma.BackendUnavailableError as error:
        print("no_such_module" in str(error))
    """
    assert run_python(code, plugin / "a.parquet").splitlines() == [
        "True False",
        "toy_framework [[3, 0], [1, 2]] 3",
        "[[[3, 0]], [[1, 2]]]",
        "True",
    ]


def test_a_backend_is_found_by_its_arrays(plugin):
    code = """
    import numpy as np, toy_framework, merlin_arrow as ma
    values, offsets = map(toy_framework.Tensor, (np.arange(3), np.array([0, 1, 3])))
    print(ma.column(values, offsets).backend, ma.convert({"x": (values, offsets)}, "polars").rows())
    """
    assert run_python(code) == "toy [([0],), ([1, 2],)]"


def test_the_required_dependencies_are_enough():
    code = """
    import numpy as np, merlin_arrow as ma
    table = ma.table({"h": [np.ones((1, 2)), None], "s": ["a", None], "g": {"n": [1, None]}})
    table = ma.table(table.to_polars()).pad({"h": 1}).fill_null(0).filter([True, False])
    print(ma.available_backends(), ma.convert(table, "numpy")["h"].tolist(), len(repr(table)) > 0)
    for target in ("torch", "tensorflow", "jax", "pandas"):
        try:
            ma.convert(table, target)
        except ma.BackendUnavailableError as error:
            print(error.remedy)
    """
    assert run_python(BLOCK + textwrap.dedent(code)).splitlines() == [
        "['numpy'] [[[1.0, 1.0]]] True",
        *(f"Run `pip install {name}`." for name in ("torch", "tensorflow", "jax", "pandas")),
    ]


def test_importing_and_converting_load_only_what_they_need():
    code = """
    import sys, numpy as np, merlin_arrow as ma
    ma.table({"x": np.zeros(2)}).to_dict()
    heavy = "torch tensorflow jax pandas polars numba pyarrow.parquet pyarrow.compute".split()
    print([name for name in heavy if name in sys.modules])
    """
    assert run_python(code) == "[]"


def test_a_table_from_another_process_is_a_pytree_with_an_equal_hash(tmp_path):
    table = ma.table({"x": torch.ones(2)})
    hash(table.schema)
    (tmp_path / "table").write_bytes(pickle.dumps(table))
    code = """
    import pathlib, pickle, sys
    table = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
    import torch, merlin_arrow as ma
    print(torch.utils._pytree.tree_leaves(table), table.schema in {ma.Schema(list(table.schema))})
    """
    assert run_python(code, tmp_path / "table") == "[tensor([1., 1.])] True"

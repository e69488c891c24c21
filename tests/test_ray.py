"""Ray opens ports, so all that starts it is in `ray_cases.py`, and runs in isolation from here."""

import sys

import pytest

import merlin_arrow as ma
from benchmarks import isolated
from tests.support import ROOT, run_python


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_on_a_real_cluster():
    command = [sys.executable, "-m", "pytest", "-q", "--show-capture=no", "tests/ray_cases.py"]
    done = isolated.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_guide_is_not_run_among_the_other_pages():
    assert "```python" not in (ROOT / "docs/ray.md").read_text(encoding="utf-8")


def test_without_ray_the_error_says_how_to_install_it():
    code = """
        import sys
        sys.modules["ray"] = None
        import merlin_arrow as ma
        try:
            ma.dataset({"id": [1]}).to_ray()
        except ma.BackendUnavailableError as error:
            print(error)
    """
    assert "pip install 'merlin-arrow[ray]'" in run_python(code)


@pytest.mark.parametrize(
    ("change", "path", "on", "error", "message"),
    [
        (lambda x: x, "out.parquet", ma.Ray(), ValueError, "folder of parts"),
        (lambda x: x, "out", "ray", TypeError, "must be a cluster"),
        (lambda x: x.repeat(), "out", ma.Ray(), ValueError, "without end"),
        (lambda x: x.collect(), "out", ma.Ray(), TypeError, "Give a Dataset"),
    ],
)
def test_what_no_cluster_can_write_is_refused_at_once(tmp_path, change, path, on, error, message):
    with pytest.raises(error, match=message):
        ma.write_parquet(change(ma.dataset({"id": [1]})), tmp_path / path, on=on)
    assert not list(tmp_path.iterdir())


class Repeating:
    """A cluster on which every part is also written by an attempt that does not count."""

    def each(self, data, job):
        for start in range(12):
            job(iter([data.collect()[start : start + 2]]))
            yield job(iter([data.collect()[start : start + 1]]))
        self.late = lambda: job(data.blocks())


def test_only_the_attempts_that_count_reach_the_data_set(tmp_path):
    cluster = Repeating()
    ma.write_ipc(ma.dataset({"id": range(12)}), tmp_path / "out", on=cluster)
    with pytest.raises(ma.DataError, match="cannot see"):
        cluster.late()
    assert ma.read_ipc(tmp_path / "out").collect()["id"].to_pylist() == list(range(12))
    assert [x.name for x in tmp_path.iterdir()] == ["out"]

"""What the sdist and the wheel hold. tests/installs.py has the checks that need a package index."""

import sys
import tarfile
from importlib.metadata import distributions

import pytest

import merlin_arrow as ma
from tests.distribution import build, run, run_main_job
from tests.support import ROOT


@pytest.mark.slow
def test_the_wheel_holds_the_package_alone_and_runs_the_main_job(tmp_path):
    sdist, wheel = build(tmp_path)
    with tarfile.open(sdist) as archive:
        top = {name.split("/")[1] for name in archive.getnames() if "/" in name}
    generated = {"PKG-INFO", "setup.cfg", "merlin_arrow.egg-info"}
    documents = {"README.md", "CHANGELOG.md", "MANIFEST.in", "pyproject.toml"}
    assert top == {"merlin_arrow", *documents, *generated}

    [built] = distributions(path=[str(wheel)])
    sources = {str(path.relative_to(ROOT)) for path in (ROOT / "merlin_arrow").rglob("*.py")}
    files = {str(file) for file in built.files if not file.parts[0].endswith(".dist-info")}
    assert files == {*sources, "merlin_arrow/py.typed"}
    assert wheel.name == f"merlin_arrow-{ma.__version__}-py3-none-any.whl"
    assert built.entry_points.select(group="console_scripts").names == {"merlin-arrow"}

    # A script's own folder comes first on its path.
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    assert run_main_job(sys.executable, "numpy", site).is_relative_to(site)

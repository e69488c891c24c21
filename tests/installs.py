"""Installs into clean environments. They need a package index, so only `make test-install` and
`make test-pythons` collect this file."""

import json
import re
import tempfile
import venv
from pathlib import Path

import pytest

from tests.distribution import build, copy_source, run, run_main_job
from tests.support import BACKENDS, ROOT

pytestmark = pytest.mark.timeout(1800)


def requirements(framework, url):
    """With the framework's build for development, where the default one takes gigabytes."""
    pinned = re.findall(rf"(?m)^{framework}\b.*", (ROOT / "requirements-dev.txt").read_text())
    # tensorflow-cpu takes the place of the extra, which would install a second TensorFlow.
    extra = "" if framework in ("numpy", "tensorflow") else f"[{framework}]"
    return [f"merlin-arrow{extra} @ {url}", *pinned]


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    return build(tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="module")
def wheel(archives):
    return archives[1].as_uri()


@pytest.fixture(scope="module")
def git(tmp_path_factory):
    folder = copy_source(tmp_path_factory.mktemp("repository"))
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *words, cwd=folder)
    return f"git+file://localhost{folder}"  # older pips need a host


@pytest.fixture
def scripts():
    """The bin folder of a new environment, which is too large for pytest to keep."""
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        yield Path(folder).resolve() / "bin"


@pytest.mark.parametrize("framework", BACKENDS)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_and_the_demo(source, framework, scripts, tmp_path, request):
    url = request.getfixturevalue(source)
    run(scripts / "pip", "install", *requirements(framework, url))
    run(scripts / "pip", "check")
    listed = json.loads(run(scripts / "merlin-arrow", "backends", "--json", cwd=tmp_path))
    installed = {entry["name"] for entry in listed["backends"] if entry["installed"]}
    assert installed == {"numpy", framework}

    assert run_main_job(scripts / "python", framework, tmp_path).is_relative_to(scripts.parent)
    demo = json.loads(run(scripts / "merlin-arrow", "demo", "--json", cwd=tmp_path))
    assert demo["epochs"][-1]["loss"] < demo["epochs"][0]["loss"]


def test_an_index_would_accept_the_metadata_and_render_the_readme(archives, scripts):
    run(scripts / "pip", "install", "twine", "readme-renderer[md]")
    run(scripts / "twine", "check", "--strict", *archives)
    page = run(scripts / "python", "-m", "readme_renderer", ROOT / "README.md")
    assert all(tag in page for tag in ("<h1", "<pre", "<table"))

"""Every sample in the README and the manual, and the site that is built from them."""

import doctest
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib

import pytest

import merlin_arrow as ma
from benchmarks.remote import ENVIRONMENT, KEY, SECRET, client, s3_server, upload
from merlin_arrow.backends.registry import ENTRY_POINTS
from tests.support import ROOT, write

FENCE = re.compile(
    r"^ *```(\w*)\n(.*?)^ *```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE
)
PAGES = {
    path.name: FENCE.findall(path.read_text(encoding="utf-8"))
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}
NEEDING_MORE = {"remote.md": "an S3 server", "ray.md": "a cluster", "gpu.md": "a GPU"}
"""The pages that may have `py` samples, which only the tests that have those can run."""
SETUP = re.compile(r"^(?:make|pip) .*\n", re.MULTILINE)


def with_samples():
    for name, samples in PAGES.items():
        starts_processes = any(kind == "sh" and SETUP.sub("", text) for kind, text, _ in samples)
        if samples:
            yield pytest.param(name, marks=[pytest.mark.slow] * starts_processes)


def check_setup(line):
    """Running these would build environments, and run these tests again."""
    program, *words = shlex.split(line, comments=True)
    if program == "make":
        assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extras in re.findall(r"\[([\w,-]+)]", line):
        assert set(extras.split(",")) <= project["optional-dependencies"].keys()


def run_shell(script, shown):
    for line in SETUP.findall(script):
        check_setup(line)
    command = f'merlin-arrow() {{ {shlex.quote(sys.executable)} -m merlin_arrow "$@"; }}\n'
    done = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", command + SETUP.sub("", script)],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"},
    )
    assert done.returncode == 0, done.stderr
    if shown:
        assert doctest.OutputChecker().check_output(shown, done.stdout, doctest.ELLIPSIS), (
            done.stdout
        )


@pytest.mark.parametrize("page", list(with_samples()))
def test_the_samples_on_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ma.Backend, "registered", dict(ma.Backend.registered))
    names = {}
    for kind, text, shown in PAGES[page]:
        if kind == "python":
            exec(compile(text, page, "exec"), names)
        elif kind == "sh":
            run_shell(text, shown)
        elif kind == "toml":
            assert list(tomllib.loads(text)["project"]["entry-points"]) == [ENTRY_POINTS]
        elif kind == "py" and page in NEEDING_MORE:
            compile(text, page, "exec")
        else:
            assert kind == "text", f"No test runs this sample:\n{text}"


@pytest.mark.slow
def test_the_s3_sample_runs(tmp_path, monkeypatch):
    [sample] = (text for kind, text, _ in PAGES["remote.md"] if kind == "py")
    write(tmp_path / "day=1" / "a.parquet", {"id": [1]})
    with s3_server() as endpoint:
        variables = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET} | dict.fromkeys(
            ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), f"http://{endpoint}"
        )
        for name, value in (ENVIRONMENT | variables).items():
            monkeypatch.setenv(name, value)
        upload(tmp_path, client(endpoint), "bucket/train")
        exec(compile(sample, "remote.md", "exec"), {})


def public_names():
    return dict(runpy.run_path(str(ROOT / "docs" / "hooks.py"))["public"]())


def test_every_public_name_has_a_docstring_of_its_own():
    names = public_names()
    assert {"ma.table", "ma.ops.Clip", "ma.metrics.evaluate"} <= names.keys()
    assert not [
        name for name, x in names.items() if not x.__doc__ or x.__doc__.startswith(f"{x.__name__}(")
    ]


@pytest.mark.slow
def test_the_site_builds_with_every_public_name_and_needs_no_other_host(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    reference = re.sub("<[^>]*>", " ", (tmp_path / "reference.html").read_text(encoding="utf-8"))
    assert public_names().keys() | {"state_dict", "select_by_tag"} <= set(reference.split())
    fetched = re.compile(r"""(?:\bsrc=|<link[^>]*href=|url\(|@import )["']?(?:https?:)?//""")
    for path in (*tmp_path.rglob("*.html"), *tmp_path.rglob("*.css")):
        assert not fetched.search(path.read_text(encoding="utf-8")), path

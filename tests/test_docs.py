import re

import pytest

import merlin_arrow as ma
from tests.support import ROOT

SAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_samples_on_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ma.Backend, "registered", dict(ma.Backend.registered))
    samples = SAMPLE.findall(page.read_text(encoding="utf-8"))
    assert samples
    exec(compile("\n".join(samples), page.name, "exec"), {})

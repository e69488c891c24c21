import re

import pytest

from tests.support import ROOT

SAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [ROOT / "README.md", ROOT / "docs" / "loading.md", ROOT / "docs" / "tables.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_samples_on_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples = SAMPLE.findall(page.read_text(encoding="utf-8"))
    assert samples
    exec(compile("\n".join(samples), page.name, "exec"), {})

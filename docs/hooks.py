"""What MkDocs adds to the pages: the reference, and the examples and schemas that they link to."""

import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import griffe
from mkdocs.structure.files import File, Files

import merlin_arrow

ROOT = Path(__file__).parent.parent
MARKER = "<!-- public names -->"
SECTIONS = {
    "pipeline": "Data sets and loaders",
    "integrations": "Integrations",
    "table": "Tables and columns",
    "schema": "Schemas",
    "ops": "Operators",
    "metrics": "Metrics",
    "backends": "Backends",
    "errors": "Errors",
}
MADE_BY_FUNCTIONS = ("Column", "Comparison", "Dataset", "Inputs", "Loader", "Table")
INTERNAL = {
    "Backend": "registered on_import narrows is_traced is_plain why_not_ragged why_not_exported "
    "why_not_shared adopt adopt_dense adopt_ragged aligns_every_batch length",
    "Column": "layout framework copied rows is_concrete described leaves apply indices "
    "take_checked conformed moved on_host exportable exported",
    "ColumnNotFoundError": "among",
    "ColumnSchema": "parents root_kind doubt tfmd home origin plain evolve in_lists",
    "Loader": "behind_wrapper flat_spec ragged_keys packed",
    "Schema": "tfmd having expand lookup by_column",
    "Table": "unchecked rows tensors",
}
"""Members that are shared between the layers, and are not for users."""


class FencedDoctests(griffe.Extension):
    """Markdown would read `>>>` as quotations."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            fenced = r"```pycon\n\g<0>\n```"
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", fenced, obj.docstring.value)


def public(module: ModuleType = merlin_arrow, prefix: str = "ma") -> Iterator[tuple[str, Any]]:
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", value


def _reference() -> str:
    sections = {layer: list[str]() for layer in SECTIONS}
    for name, value in sorted(public(), key=lambda pair: inspect.isclass(pair[1])):
        hidden = ["_.*", "step", *INTERNAL.get(value.__name__, "").split()]
        options = {
            "heading": name,
            "toc_label": name,
            "filters": [f"!^({'|'.join(hidden)})$"],
            "merge_init_into_class": value.__name__ not in MADE_BY_FUNCTIONS,
        }
        entry = f"::: {value.__module__}.{value.__name__}\n    options: {json.dumps(options)}"
        sections[value.__module__.split(".")[1]].append(entry)
    return "\n\n".join(
        part
        for layer, entries in sections.items()
        if entries
        for part in (f"## {SECTIONS[layer]}", *entries)
    )


def _examples() -> str:
    parts = ["# Examples", "These are in `examples/`, and the tests run them."]
    for path in sorted((ROOT / "examples").glob("*.py")):
        parts += [f"## {path.name}", f"````python\n{path.read_text(encoding='utf-8')}````"]
    return "\n\n".join(parts)


def on_files(files: Files, config: Any) -> Files:
    files.append(File.generated(config, "examples.md", content=_examples()))
    for path in (ROOT / "schemas").glob("*.json"):
        files.append(File.generated(config, f"schemas/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Links that leave docs/ work in a clone. On the site they lead to the copies above."""
    markdown = re.sub(r"]\(\.\./examples[^)]*", "](examples.md", markdown)
    markdown = markdown.replace("](../schemas/", "](schemas/")
    return markdown.replace(MARKER, _reference()) if MARKER in markdown else markdown

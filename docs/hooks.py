"""MkDocs hooks for what the site cannot read from docs/: the examples, and the classes made at import."""

import importlib
import inspect
import re
import textwrap
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    for path in sorted(ROOT.glob("examples/**/*.py")):
        page = f"# {path.name}\n\n```python\n{path.read_text(encoding='utf-8')}```\n"
        files.append(
            File.generated(config, path.relative_to(ROOT).with_suffix(".md").as_posix(), content=page)
        )
    return files


def on_page_markdown(markdown, **_):
    markdown = re.sub(r"\]\(\.\./(examples/[\w/]+)\.py\)", r"](\1.md)", markdown)
    return re.sub(r"<!-- classes of ([\w.]+) -->", lambda marker: classes_of(marker[1]), markdown)


def classes_of(module_name):
    """The signature and docstring of each public class that the module has once it is imported."""
    module, parts = importlib.import_module(module_name), []
    for name in sorted(module.__all__, key=str.lower):
        if inspect.isclass(kind := getattr(module, name)):
            parameters = inspect.signature(kind).parameters.values()
            arguments = ", ".join(str(one.replace(annotation=one.empty)) for one in parameters)
            call = textwrap.fill(f"{name}({arguments})", 90, subsequent_indent="    ")
            parts.append(f"### {name}\n\n```python\n{call}\n```\n\n{inspect.cleandoc(kind.__doc__ or '')}\n")
    return "\n".join(parts)

"""Sphinx's settings for the manual's site and the man pages. `make docs` builds both."""

import os
import re
import subprocess
from pathlib import Path
from typing import Any

import muster
from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
C_TOPICS = re.findall(r"@defgroup (\w+) (.+)", (ROOT / "include/muster.h").read_text())

project = "muster"
version = release = muster.__version__
extensions = ["breathe", "myst_parser", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["*.md", "docs/**"]
exclude_patterns = ["build*", ".*"]
default_role = "literal"
highlight_language = "text"
myst_heading_anchors = 3

html_theme = "furo"
html_title = f"muster {version}"
html_show_copyright = html_copy_source = False

breathe_default_project = "muster"
breathe_domain_by_extension = {"h": "c"}
breathe_default_members = ("members", "undoc-members")
breathe_show_include = False

autodoc_member_order = "bysource"
autodoc_mock_imports = ["torchft"]
autodoc_preserve_defaults = True

# The man pages are committed, so they carry no date.
today = " "
man_pages = [(f"docs/reference/{name}", f"muster-{name}", title, [], 3) for name, title in C_TOPICS]


def parse_header(app: Sphinx) -> None:
    output = Path(app.doctreedir)
    output.mkdir(parents=True, exist_ok=True)
    subprocess.run(["doxygen"], cwd=HERE, env={**os.environ, "DOXYGEN_OUTPUT": output}, check=True)
    app.config.breathe_projects = {"muster": str(output / "xml")}


def add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    """The README's table of pages is the site's menu: a section for each row."""
    if page == root_doc:
        for caption, row in re.findall(r"^\| (\w[^|]*) \| (\[.*)", source[0], re.M):
            pages = "\n".join(re.findall(r"\]\(([\w/-]+)\.md\)", row))
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n{pages}\n```\n"
    elif page == "docs/reference":
        c_pages = [f"C: {title} <reference/{name}>" for name, title in C_TOPICS]
        pages = "\n".join([*c_pages, "reference/python", "reference/torch"])
        source[0] += f"\n```{{toctree}}\n:maxdepth: 1\n{pages}\n```\n"


def name_arrays(*arguments: Any) -> tuple[str | None, str | None]:
    """Autodoc spells out the alias Array, which is a union of private types."""
    *_, signature, result = arguments
    return signature and re.sub(
        r"[~\w.]*_HasDLPack \| [~\w.]*_HasBuffer", "Array", signature
    ), result


def drop_group_headings(app: Sphinx, tree: nodes.document, page: str) -> None:
    """Breathe puts a topic's introduction under a heading that repeats the page's title."""
    for entry in list(tree.findall(addnodes.desc)):
        if entry["objtype"] == "group":
            entry.replace_self(entry.children[-1].children)


def drop_links(app: Sphinx, tree: nodes.document, page: str) -> None:
    """A man page would print each link's anchor after its text."""
    if app.builder.name == "man":
        for link in list(tree.findall(nodes.reference)):
            link.replace_self(link.children)


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", parse_header)
    app.connect("source-read", add_navigation)
    app.connect("doctree-resolved", drop_links)
    app.connect("doctree-resolved", drop_group_headings)
    app.connect("autodoc-process-signature", name_arrays)

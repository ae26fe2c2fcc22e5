"""Sphinx's settings. The site is built from the repository's root, so that the pages' links work in both places."""

import re
from pathlib import Path

project, root_doc = "jaxnorm", "README"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/results/**.md", "notebooks/*.ipynb"]

myst_enable_extensions, myst_heading_anchors = ["dollarmath"], 3
nb_execution_mode = "off"  # The notebooks hold the outputs of a full run.

default_role = "code"
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings, autodoc_preserve_defaults = False, True
napoleon_use_ivar, maximum_signature_line_length, toc_object_entries_show_parents = True, 90, "hide"

html_theme, html_title, html_show_copyright = "furo", "jaxnorm", False
html_static_path, html_css_files, html_extra_path = ["site/formulas.css"], ["formulas.css"], ["site/index.html"]


def _add_contents(_, name, source):
    """The site's menu is the README's two tables. Sphinx's own markup for it would clutter the README."""
    if name != root_doc:
        return
    pages = re.findall(r"^\| \[.*?\]\((.*?)\)", source[0], re.M)
    results = sorted(str(path) for path in Path("docs/results").glob("*/*.md"))
    for caption, listed in {
        "Manual": [page for page in pages if page.endswith(".md")],
        "Notebooks": [page for page in pages if page.endswith(".ipynb")],
        "Measurements": results,
    }.items():
        source[0] += "\n".join(["\n```{toctree}", ":hidden:", f":caption: {caption}", *listed, "```\n"])


def setup(app):
    app.connect("source-read", _add_contents)

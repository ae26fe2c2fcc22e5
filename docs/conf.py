"""Sphinx's settings. The site is built from the repository's root, so that the pages' links work in both places."""

import inspect
import re
from pathlib import Path

from flax import linen, nnx

project, root_doc = "jaxnorm", "README"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/results/**.md", "notebooks/*.ipynb"]

myst_enable_extensions, myst_heading_anchors = ["dollarmath"], 3
nb_execution_mode = "off"  # The notebooks hold the outputs of a full run.

default_role = "code"
autodoc_default_options = {"members": True, "special-members": "__call__"}
autodoc_member_order = "bysource"  # For a module, this is the order of `__all__`.
autodoc_typehints = "none"  # Sphinx would spell out each alias, such as the ten types that count as an array.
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


def _layer_signature(app, what, name, layer, *_):
    """A layer's own options. Sphinx would show the signature of nnx's metaclass, and the addresses of initializers."""
    if what != "class" or not issubclass(layer, (nnx.Module, linen.Module)):
        return None
    shown = []
    for option in inspect.signature(layer.__init__).parameters.values():
        if option.name not in ("self", "parent", "name"):
            is_plain = option.default is option.empty or isinstance(option.default, (int, float, str, type(None)))
            shown.append(option.replace(annotation=option.empty, default=option.default if is_plain else ...))
    return str(inspect.Signature(shown)).replace("Ellipsis", "..."), None


def _skip_member(app, what, name, member, *_):
    """Fields are in their class's signature already. A layer's call is shown even where it has no docstring."""
    if name.endswith("_init") or str(member.__doc__).startswith("Alias for field"):
        return True
    return False if name == "__call__" and inspect.isfunction(member) else None


def setup(app):
    app.connect("source-read", _add_contents)
    app.connect("autodoc-process-signature", _layer_signature)
    app.connect("autodoc-skip-member", _skip_member)

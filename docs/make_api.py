"""Write docs/api.md from the docstrings: `python -m docs.make_api`."""

import inspect
import re
from pathlib import Path

import jaxnorm
import jaxnorm.linen
import jaxnorm.nnx

PATH = Path(__file__).with_name("api.md")


def _signature(function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def _text(thing):
    """A docstring as Markdown: argument lists become bullets, and examples code blocks."""
    parts = []
    for part in inspect.cleandoc(thing.__doc__).split("\n\n"):
        if part.startswith(">>>"):
            part = f"```pycon\n{part}\n```"
        elif part.startswith(("Args:", "Attributes:")):
            part = re.sub(r"^    (\w+):", r"- `\1`:", part.split("\n", 1)[1], flags=re.M).replace("\n        ", "\n  ")
        parts.append(part)
    return "\n\n".join(parts)


def _entry(name, thing):
    if not inspect.isclass(thing):
        yield f"### {name}\n\n`{name}{_signature(thing)}`\n\n{_text(thing)}"
        return
    yield f"### {name}\n\n{_text(thing)}"
    for member, value in vars(thing).items():
        value = getattr(thing, member) if isinstance(value, classmethod | staticmethod) else value
        ours = getattr(getattr(value, "fget", value), "__module__", "").startswith("jaxnorm")
        if ours and (member == "__call__" or not member.startswith("_")) and value.__doc__:
            call = "" if isinstance(value, property) else _signature(value)
            yield f"`{name}.{member}{call}`: {_text(value)}"


def reference():
    parts = [
        "# API reference",
        "Built from the docstrings by `python -m docs.make_api`. `**options` are listed under `normalize`.",
    ]
    for module in (jaxnorm, jaxnorm.backward, jaxnorm.scalers, jaxnorm.nnx, jaxnorm.linen):
        parts += [f"## {module.__name__}", _text(module)]
        for name in module.__all__:
            if not inspect.ismodule(getattr(module, name)):
                parts += _entry(name, getattr(module, name))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PATH.write_text(reference(), "utf-8")

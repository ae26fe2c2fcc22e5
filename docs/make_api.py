"""Write docs/api.md from the docstrings: `python -m docs.make_api`."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import flax.linen
import flax.nnx

import jaxnorm
import jaxnorm.linen
import jaxnorm.nnx

PATH = Path(__file__).with_name("api.md")


def _definition(function):
    """The function as its source spells it, which is the same under every version of Python, JAX and Flax."""
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(function)))).body[0]


def _parameter(name, annotation, default):
    return (
        name
        + (f": {ast.unparse(annotation)}" if annotation else "")
        + (f" = {ast.unparse(default)}" if default else "")
    )


def _parameters(function):
    args = _definition(function).args
    defaults = [None] * (len(args.args) - len(args.defaults)) + args.defaults
    found = [_parameter(a.arg, a.annotation, d) for a, d in zip(args.args, defaults, strict=True)]
    if args.vararg or args.kwonlyargs:
        found.append(_parameter("*" + args.vararg.arg, args.vararg.annotation, None) if args.vararg else "*")
    found += [_parameter(a.arg, a.annotation, d) for a, d in zip(args.kwonlyargs, args.kw_defaults, strict=True)]
    if args.kwarg:
        found.append(_parameter("**" + args.kwarg.arg, args.kwarg.annotation, None))
    return [parameter for parameter in found if parameter not in ("self", "cls")]


def _fields(cls):
    """The options of a linen layer: those of Flax's class, and then our own."""
    found = {}
    for base in reversed(cls.__mro__[: cls.__mro__.index(flax.linen.Module)]):
        for field in _definition(base).body:
            if isinstance(field, ast.AnnAssign):
                found[field.target.id] = _parameter(field.target.id, field.annotation, field.value)
    return list(found.values())


def _block(name, parameters, returns=None):
    end = f") -> {ast.unparse(returns)}" if returns else ")"
    line = f"{name}({', '.join(parameters)}{end}"
    lines = [line] if len(line) <= 100 else [f"{name}(", *(f"    {parameter}," for parameter in parameters), end]
    return "\n".join(["```text", *lines, "```"])


def _signature(name, function):
    return _block(name, _parameters(function), _definition(function).returns)


def _constructor(name, cls):
    if issubclass(cls, flax.linen.Module):
        yield _block(name, _fields(cls))
    elif issubclass(cls, flax.nnx.Module) and "__init__" in vars(cls):
        yield _block(name, _parameters(cls.__init__))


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
        yield f"### {name}\n\n{_signature(name, thing)}\n\n{_text(thing)}"
        return
    yield from (f"### {name}", *_constructor(name, thing), _text(thing))
    ported = [
        base for base in thing.__bases__ if base.__name__ == "Ported" and name == "BatchNorm"
    ]  # All five share it.
    for member, value in (item for cls in (thing, *ported) for item in vars(cls).items()):
        value = getattr(thing, member) if isinstance(value, classmethod | staticmethod) else value
        ours = getattr(getattr(value, "fget", value), "__module__", "").startswith("jaxnorm")
        if ours and (member == "__call__" or not member.startswith("_")) and value.__doc__:
            yield f"`{name}.{member}`" if isinstance(value, property) else _signature(f"{name}.{member}", value)
            yield _text(value)


def reference():
    parts = [
        "# API reference",
        "Built from the docstrings by `python -m docs.make_api`. The options that the norms share are explained under "
        "`normalize`. `Data` is an array of any library, a number, a nested list or a table. `Axis` is one axis or "
        "several. `NonNegative` and `AtLeastOne` are numbers that may change from call to call without recompiling.",
    ]
    for module in (jaxnorm, jaxnorm.backward, jaxnorm.scalers, jaxnorm.nnx, jaxnorm.linen):
        parts += [f"## {module.__name__}", _text(module)]
        for name in module.__all__:
            if not inspect.ismodule(getattr(module, name)):
                parts += _entry(name, getattr(module, name))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PATH.write_text(reference(), "utf-8")

"""python.md, from the public packages' exports.

Signatures are read from the source. Evaluated annotations would expand every type alias, and
their `repr` depends on the versions of Python and NumPy.
"""

import ast
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from tools.reference.markdown import (
    GLOSSARY_NOTE,
    escape_text,
    format_code_block,
    format_docstring,
    format_link,
    format_table,
    split_attributes,
)

# Each public module with its public names. None stands for the module's `__all__`.
PUBLIC_MODULES = {
    "greyreid.core": None,
    "greyreid.cluster": None,
    "greyreid.core.methods": None,
    "greyreid.core.methods.greyreid": None,
    "greyreid.core.models.network": ["Network"],
    "greyreid.kernels": None,
}
_RESULTS_HEADING = "Returned classes"
# A class that is only returned has public attributes. Its methods are internal, except for these.
_PUBLIC_RESULT_METHODS = {"Model.embed"}
# Custom methods build on these, so all their methods are public. Another exported class's method
# is public if its docstring has `Args:` or `Returns:`.
_EXTENSION_CLASSES = {"Method", "GreyReID", "Network", "Frozen"}
_MAX_LINE_LENGTH = 100


def render_python_api() -> Iterator[str]:
    """Yield the page's blocks."""
    sections = {}
    for module_name, names in PUBLIC_MODULES.items():
        module = import_module(module_name)
        sections[module_name] = {name: getattr(module, name) for name in names or module.__all__}
    exports = [value for section in sections.values() for value in section.values()]
    returned_classes = {
        returned_class.__name__: returned_class
        for export in exports
        for returned_class in _find_returned_classes(export)
        if returned_class not in exports
    }
    sections[_RESULTS_HEADING] = dict(sorted(returned_classes.items()))

    yield "# Python API"
    yield (
        "Import each name from the module in its section's heading. Invalid input raises "
        "[`UserError`](#usererror).\n`StrPath` is a `str` or a path object. "
        f"{GLOSSARY_NOTE}"
    )
    yield format_table(
        ["Section", "Names"],
        (
            [format_link(heading), ", ".join(format_link(f"`{name}`") for name in values)]
            for heading, values in sections.items()
        ),
    )
    for heading, values in sections.items():
        yield f"## {heading}"
        if heading == _RESULTS_HEADING:
            yield "The calls above return these. Their import paths are not part of the API."
        else:
            yield format_docstring(sys.modules[heading].__doc__)
        for name, value in values.items():
            yield f"### `{name}`"
            yield from _render_value(name, value)


def _render_value(name: str, value: Any) -> Iterator[str]:
    if inspect.isclass(value):
        yield from _render_class(value)
    elif inspect.ismodule(value):
        yield format_docstring(value.__doc__)
        for node in _parse_module(value).body:
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                yield f"#### `{name}.{node.name}`"
                yield from _render_function(node)
    elif callable(value):
        yield from _render_function(_find_definition(value))
    else:
        yield format_code_block(f"{name} = {value!r}", "python")


def _render_function(node: ast.FunctionDef) -> Iterator[str]:
    yield format_code_block(_format_signature(node), "python")
    yield format_docstring(ast.get_docstring(node))


def _render_class(class_: type) -> Iterator[str]:
    node = _find_definition(class_)
    bases = f"({', '.join(map(ast.unparse, node.bases))})" if node.bases else ""
    yield format_code_block(f"class {node.name}{bases}", "python")
    docstring, descriptions = split_attributes(ast.get_docstring(node))
    yield format_docstring(docstring)
    rows = {name: [f"`{name}`", "", "", text] for name, text in descriptions.items()}
    for name, (member, owner) in _collect_members(class_).items():
        if isinstance(member, ast.AnnAssign) or _is_property(member):
            row = _describe_attribute(name, member, owner)
            rows[name] = [*row[:-1], descriptions.get(name, row[-1])]
    yield format_table(["Attribute", "Type", "Default", "Description"], rows.values())
    for method, _ in _list_public_methods(class_):
        yield f"#### `{node.name}.{method.name}`"
        yield from _render_function(method)


def _list_public_methods(class_: type) -> Iterator[tuple[ast.FunctionDef, type]]:
    """Yield the definition and the defining class of each method that belongs to the API."""
    for name, (node, owner) in _collect_members(class_).items():
        if not isinstance(node, ast.FunctionDef) or _is_property(node):
            continue
        if not _is_exported(class_):
            is_public = f"{class_.__name__}.{name}" in _PUBLIC_RESULT_METHODS
        elif class_.__name__ in _EXTENSION_CLASSES:
            is_public = True
        else:
            docstring = (owner.__doc__ if name == "__init__" else None) or ""
            docstring += ast.get_docstring(node) or ""
            is_public = "Args:" in docstring or "Returns:" in docstring
        if is_public:
            yield node, owner


def _collect_members(class_: type) -> dict[str, tuple[ast.FunctionDef | ast.AnnAssign, type]]:
    """Return each public member's definition and its class, up to a base with its own entry."""
    members: dict[str, tuple[ast.FunctionDef | ast.AnnAssign, type]] = {}
    for owner in class_.__mro__:
        if not _is_project_class(owner) or (owner is not class_ and _is_exported(owner)):
            break
        for node in _find_definition(owner).body:
            if isinstance(node, ast.FunctionDef):
                name = node.name
            elif isinstance(node, ast.AnnAssign):
                name = ast.unparse(node.target)
            else:
                continue
            if not name.startswith("_") or name == "__init__":
                members.setdefault(name, (node, owner))
    return members


def _describe_attribute(name: str, node: ast.FunctionDef | ast.AnnAssign, owner: type) -> list[str]:
    if isinstance(node, ast.FunctionDef):
        annotation, default, description = node.returns, None, ast.get_docstring(node) or ""
    else:
        annotation, default, description = node.annotation, node.value, _read_comment(node, owner)
    is_computed = isinstance(default, ast.Call)
    return [
        f"`{name}`",
        f"`{_format_annotation(annotation)}`",
        f"`{ast.unparse(default)}`" if default and not is_computed else "",
        escape_text(description),
    ]


def _read_comment(node: ast.AnnAssign, owner: type) -> str:
    """Return the comment lines directly above `node`, and the comment at the end of its line."""
    lines = _read_source(sys.modules[owner.__module__]).splitlines()
    comments = [lines[(node.end_lineno or node.lineno) - 1].partition("  # ")[2]]
    for line in reversed(lines[: node.lineno - 1]):
        if not line.lstrip().startswith("#"):
            break
        comments.insert(0, line.lstrip(" #"))
    return " ".join(comments)


def _format_signature(node: ast.FunctionDef) -> str:
    arguments = node.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = list(map(_format_parameter, positional, defaults))
    if arguments.posonlyargs:
        parameters.insert(len(arguments.posonlyargs), "/")
    if arguments.vararg:
        parameters.append(f"*{_format_parameter(arguments.vararg)}")
    elif arguments.kwonlyargs:
        parameters.append("*")
    parameters += map(_format_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append(f"**{_format_parameter(arguments.kwarg)}")

    type_parameters = ", ".join(map(ast.unparse, node.type_params))
    prefix = f"def {node.name}[{type_parameters}](" if type_parameters else f"def {node.name}("
    suffix = f") -> {_format_annotation(node.returns)}"
    signature = prefix + ", ".join(parameters) + suffix
    if len(signature) > _MAX_LINE_LENGTH:
        signature = "\n".join([prefix, *(f"    {text}," for text in parameters), suffix])
    decorators = [
        f"@{name}"
        for name in map(ast.unparse, node.decorator_list)
        if name in ("classmethod", "staticmethod", "contextmanager")
    ]
    return "\n".join([*decorators, signature])


def _format_parameter(parameter: ast.arg, default: ast.expr | None = None) -> str:
    text = parameter.arg
    if parameter.annotation:
        text += f": {_format_annotation(parameter.annotation)}"
    return f"{text} = {ast.unparse(default)}" if default else text


def _format_annotation(annotation: ast.expr | None) -> str:
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        return annotation.value
    return ast.unparse(annotation) if annotation else "Any"


def _find_returned_classes(export: Any) -> Iterator[type]:
    """Yield the project's classes that the function `export`, or its methods, return."""
    if inspect.isclass(export):
        definitions = list(_list_public_methods(export))
    elif callable(export):
        definitions = [(_find_definition(export), export)]
    else:
        return
    for definition, owner in definitions:
        namespace = vars(sys.modules[owner.__module__])
        for node in ast.walk(ast.parse(_format_annotation(definition.returns))):
            if isinstance(node, ast.Name) and _is_project_class(namespace.get(node.id)):
                yield namespace[node.id]


def _find_definition(value: Any) -> Any:
    """Return the syntax tree of the module-level function or class `value`."""
    body = _parse_module(sys.modules[value.__module__]).body
    # An implementation follows its overloads.
    return next(node for node in reversed(body) if getattr(node, "name", None) == value.__name__)


def _is_exported(class_: type) -> bool:
    return any(
        getattr(import_module(module_name), class_.__name__, None) is class_
        and (names is None or class_.__name__ in names)
        for module_name, names in PUBLIC_MODULES.items()
    )


def _is_project_class(value: Any) -> bool:
    return inspect.isclass(value) and value.__module__.startswith("greyreid.")


def _is_property(node: ast.FunctionDef) -> bool:
    return any(ast.unparse(decorator).endswith("property") for decorator in node.decorator_list)


@cache
def _read_source(module: ModuleType) -> str:
    return inspect.getsource(module)


@cache
def _parse_module(module: ModuleType) -> ast.Module:
    return ast.parse(_read_source(module))

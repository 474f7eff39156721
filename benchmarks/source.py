"""Names the source that produced a result."""

import ast
import hashlib
from pathlib import Path


def _meaning(node: object) -> object:
    """A syntax tree as plain values. `ast.dump` would not do, as it differs between Python's versions."""
    match node:
        case ast.Expr(ast.Constant(str())):  # a docstring
            return None
        case ast.JoinedStr(parts):  # Python 3.12 pads some with an empty part
            return "JoinedStr", [_meaning(part) for part in parts if getattr(part, "value", None) != ""]
        case ast.Constant(value):
            return ascii(value)
        case ast.AST():
            # A field that a later Python adds is empty in code that does not use it.
            fields = {name: _meaning(value) for name, value in sorted(ast.iter_fields(node))}
            return type(node).__name__, {name: value for name, value in fields.items() if value}
        case list():
            return [meaning for each in node if (meaning := _meaning(each)) or each is None]
    return node


def fingerprint(*paths: Path | str) -> str:
    """A hash of the Python files at or under `paths`, whatever their comments, docstrings and layout."""
    digest = hashlib.sha256()
    for path in map(Path, paths):
        for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
            name = file.relative_to(path).as_posix()
            digest.update(ascii((name, _meaning(ast.parse(file.read_bytes())))).encode())
    return digest.hexdigest()[:12]

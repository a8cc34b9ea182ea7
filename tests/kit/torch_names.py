"""Prints what a rehearsal's modules ask of torch and Triton, and these versions lack.

A CPU never reaches the code that records graphs or measures a card's memory, so this reads it.
"""

import ast
import inspect
import json
import pkgutil
import re
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

DOTTED = re.compile(r"(torch|triton)(\.\w+)+")
# Operators are registered at run time, and the rest belongs to other vendors' builds.
# Triton's `driver` is an object, which `pkgutil` takes for the module of the same name.
ELSEWHERE = re.compile(r"torch\.(ops|classes|xpu|npu|tpu|hpu)\b|triton\.runtime\.driver\.active$")
ABSENT = object()


@cache
def resolved(name):
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return ABSENT


def takes(function, keyword):
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # Compiled functions have no signature to read.
        return True
    return keyword in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


def lacking(source):
    """Dotted names that do not exist, and keywords that their functions do not take."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {"tl": "triton.language"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names = {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
            imported |= {short: name for short, name in names.items() if DOTTED.fullmatch(name)}

    def full_name(node):
        if isinstance(node, ast.Attribute):
            return f"{full_name(node.value)}.{node.attr}"
        return imported.get(node.id, node.id) if isinstance(node, ast.Name) else "?"

    for node in nodes:
        name = full_name(node.func if isinstance(node, ast.Call) else node)
        if not DOTTED.fullmatch(name) or ELSEWHERE.match(name):
            continue
        if resolved(name) is ABSENT:
            yield name
        elif isinstance(node, ast.Call):
            keywords = filter(None, (keyword.arg for keyword in node.keywords))
            yield from (f"{name}({word}=)" for word in keywords if not takes(resolved(name), word))


if __name__ == "__main__":
    notes, missing = Path(sys.argv[1]).glob("*.modules"), defaultdict(set)
    for file in {Path(line) for note in notes for line in note.read_text().splitlines()}:
        for name in lacking(file.read_bytes()) if file.suffix == ".py" else ():
            missing[name].add(f"{file.parent.name}/{file.name}")
    print(json.dumps({name: sorted(files) for name, files in sorted(missing.items())}))

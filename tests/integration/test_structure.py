"""Static checks of the structure of `src/`."""

import ast
from collections import defaultdict
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[2]
MAX_BODY_LINES = 70
FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef)


@pytest.fixture(scope="module")
def syntax_trees():
    """Return the syntax tree of each source file, keyed by its path in the repository."""
    paths = sorted((ROOT / "src").rglob("*.py"))
    assert paths
    return {path.relative_to(ROOT): ast.parse(path.read_bytes()) for path in paths}


def count_body_lines(function):
    """Return the number of lines from the first statement after the docstring to the end."""
    body = function.body[1:] if ast.get_docstring(function) else function.body
    return function.end_lineno - body[0].lineno + 1 if body else 0


def is_overload(definition):
    return any(ast.unparse(node).endswith("overload") for node in definition.decorator_list)


def test_class_names_are_unique(syntax_trees):
    locations = defaultdict(list)
    for path, tree in syntax_trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                locations[node.name].append(f"{path}:{node.lineno}")
    duplicates = [f"{name}: {', '.join(sites)}" for name, sites in locations.items() if sites[1:]]
    assert not duplicates, "\n".join(duplicates)


def test_function_bodies_are_within_the_line_limit(syntax_trees):
    long_functions = [
        f"{path}:{node.lineno}: {node.name} has {line_count} lines, over {MAX_BODY_LINES}"
        for path, tree in syntax_trees.items()
        for node in ast.walk(tree)
        if isinstance(node, FUNCTION_NODES)
        and (line_count := count_body_lines(node)) > MAX_BODY_LINES
    ]
    assert not long_functions, "\n".join(long_functions)


def test_modules_have_no_import_cycles():
    graph = grimp.build_graph("casemate", exclude_type_checking_imports=False, cache_dir=None)
    # The modules that both import and are imported by a module, transitively, are in its cycle.
    cycles = {
        " <-> ".join(sorted({module, *members}))
        for module in graph.modules
        if (members := graph.find_upstream_modules(module) & graph.find_downstream_modules(module))
    }
    assert not cycles, "\n".join(sorted(cycles))


def test_public_classes_and_functions_have_docstrings(syntax_trees):
    undocumented = [
        f"{path}:{node.lineno}: {node.name} has no docstring"
        for path, tree in syntax_trees.items()
        for node in tree.body
        if isinstance(node, (ast.ClassDef, *FUNCTION_NODES))
        and not (node.name.startswith("_") or is_overload(node) or ast.get_docstring(node))
    ]
    assert not undocumented, "\n".join(undocumented)

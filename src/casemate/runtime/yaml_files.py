"""YAML loading and error reporting for threat files and configuration files."""

import re

import yaml  # type: ignore[import-untyped, unused-ignore]


class UniqueKeyLoader(yaml.SafeLoader):  # type: ignore[misc, unused-ignore]
    """Rejects a repeated key, where PyYAML would keep the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[object, object]:
        keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if (key.tag, key.value) in keys:
                    raise build_yaml_error(f"{key.value!r:.60} is given twice", key.start_mark)
                keys.add((key.tag, key.value))
        return dict(super().construct_mapping(node, deep))


# YAML 1.1 parses 1e-05, which JSON writes, as a string.
UniqueKeyLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789"
)


def build_yaml_error(problem: str, mark: yaml.Mark | None) -> yaml.MarkedYAMLError:
    """Return a YAML error with the message `problem` at the position `mark`."""
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def describe_yaml_error(error: yaml.YAMLError, content: bytes) -> tuple[int, str]:
    """Return the line number and cause of an `error` from parsing `content`."""
    if isinstance(error, yaml.reader.ReaderError):
        return content[: error.position].count(b"\n") + 1, "it is not UTF-8 text"
    mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "") or ""
    if "'\\t'" in problem:
        problem = "YAML is indented with spaces, and it has a tab"
    line = mark.line + 1 if mark else 1
    # An unclosed bracket or quote is only noticed on a later line.
    if (start := getattr(error, "context_mark", None)) and start.line + 1 != line:
        problem += f", {getattr(error, 'context', '')} from line {start.line + 1}"
    return line, problem

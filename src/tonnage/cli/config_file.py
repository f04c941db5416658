"""`--config FILE`: a YAML mapping from flags, without their dashes, to values."""

import argparse
import json
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tonnage.cli.parser import FlagParser
from tonnage.core.errors import InputError
from tonnage.core.files.text_files import read_text

logger = logging.getLogger("tonnage")


class _Loader(yaml.SafeLoader):
    """Reads 1e6 as a number, as YAML 1.2 does. PyYAML alone would pass it on as a string."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


class Setting(NamedTuple):
    """One flag's value from the config file."""

    value: Any
    place: str  # file and line


def read_config(path: Path, parser: FlagParser) -> dict[str, Setting]:
    """The file's settings, by the names that the parser stores them under."""
    settings: dict[str, Setting] = {}
    try:
        loader = _Loader(read_text(path).replace("\u00a0", " "))  # what a web page's spaces become when pasted
        for key, node in _entries(loader, path):
            place = f"{path}, line {key.start_mark.line + 1}"
            try:
                parsed = parser.parse_flags(_words(loader, parser, key, node))
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            for name, value in vars(parsed).items():
                if name in settings:
                    logger.warning("%s: %s is set again, so this value is used", place, key.value)
                settings[name] = Setting(value, place)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {str(error).splitlines()[0]}") from None
    return settings


def _entries(loader: yaml.SafeLoader, path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    documents = []
    while loader.check_node():
        if (node := loader.get_node()) and not _is_null(node):
            documents.append(node)
    if not documents:
        return []
    root, *others = documents
    if others:
        line = others[0].start_mark.line + 1
        raise InputError(f"{path}, line {line}: a second YAML document begins here; remove the `---` above it")
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} should have one `flag: value` on each line, like `max-model-len: 8192`")
    loader.flatten_mapping(root)
    return list(root.value)


def _words(loader: yaml.SafeLoader, parser: FlagParser, key: yaml.Node, node: yaml.Node) -> list[str]:
    """One entry as a command line. Scalars stay as typed: YAML would read a key like 0123 or 1e5 as a number."""
    name, action = parser.resolve("--" + str(key.value).strip().lstrip("-"))
    if action.dest in ("config", "help"):
        raise InputError(f"{name} cannot be set in a config file")
    # `api-key: #s3cret` is a key with a comment. Taken as the default, it would open the server to everyone.
    if (_is_null(node) and not node.value) or (action.dest == "api_key" and node.value == []):
        raise InputError(f"{name} has no value: give one, in quotes if it starts with #, or remove the line")
    if _is_null(node) or node.value == []:
        return []
    if isinstance(node, yaml.ScalarNode):
        is_bare = action.nargs == argparse.OPTIONAL and node.tag.endswith(":bool")
        return ([name] if loader.construct_object(node) else []) if is_bare else [f"{name}={node.value}"]
    if isinstance(node, yaml.SequenceNode) and action.nargs == argparse.ONE_OR_MORE:
        return [
            name,
            *(item.value if isinstance(item, yaml.ScalarNode) else _json(loader, item) for item in node.value),
        ]
    return [f"{name}={_json(loader, node)}"]


def _json(loader: yaml.SafeLoader, node: yaml.Node) -> str:
    try:
        return json.dumps(loader.construct_object(node, deep=True), default=str)
    except (TypeError, ValueError) as error:
        raise InputError(f"the value cannot be written as JSON: {error}") from None


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")

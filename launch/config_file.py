"""--config: a YAML file whose keys are the names of flags."""

import argparse
import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import yaml


class Loader(yaml.SafeLoader):
    """Reads 1e6 as a number, as JSON does. YAML 1.1 takes it for text."""


EXPONENT = re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$")
Loader.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT, "-0123456789")


def find_filed(arguments: Sequence[str], flags: Collection[str]) -> list[str]:
    """Those of these flags that a command line's file has, each as `--flag=value`."""
    parser = argparse.ArgumentParser("serve", add_help=False)
    parser.add_argument("--config")
    path = parser.parse_known_args(arguments)[0].config
    words = read_config_file(path, parser, flags) if path else []
    return [word for word in words if word.partition("=")[0] in flags]


def read_config_file(
    path: str, parser: argparse.ArgumentParser, valued: Collection[str]
) -> list[str]:
    """The command line that the file stands for. The `valued` flags are no switches."""
    complaint = f"--config: {path} is not a YAML mapping from names of flags to values"
    try:
        data = Path(path).expanduser().read_bytes()
        values, texts = yaml.load(data, Loader) or {}, yaml.load(data, yaml.BaseLoader)
    except OSError as error:
        parser.error(f"--config: cannot read {path}: {error.strerror}")
    except (yaml.YAMLError, ValueError) as error:  # its text quotes the file, which may hold a key
        mark = getattr(error, "problem_mark", None)
        parser.error(f"{complaint}: see line {mark.line + 1}" if mark else complaint)
    if not isinstance(values, dict):
        parser.error(complaint)
    if "config" in values:
        parser.error(f"--config: {path} cannot name another such file")
    spelt = (_spell(str(n), value, texts.get(n, value), valued) for n, value in values.items())
    return [word for words in spelt for word in words]


def _spell(name: str, value: Any, text: Any, valued: Collection[str]) -> list[str]:
    """`text` is the value as it was typed: YAML turns 1.10, 0123 and off into other things."""
    flag = "--" + name.replace("_", "-")
    if value is None or (isinstance(value, bool) and flag not in valued):
        return [flag] if value else []
    if isinstance(value, list):
        return [flag, *map(str, text)] if value else []
    return [f"{flag}={json.dumps(value, default=str) if isinstance(value, dict) else text}"]

"""--config: a YAML file whose keys are the names of flags."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import yaml


class Loader(yaml.SafeLoader):
    """Reads 1e6 as a number, as JSON does. YAML 1.1 takes it for text."""


EXPONENT = re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$")
Loader.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT, "-0123456789")


def read_config_file(path: str, parser: argparse.ArgumentParser) -> list[str]:
    """The command line that the file stands for."""
    complaint = f"--config: {path} is not a YAML mapping from names of flags to values"
    try:
        data = Path(path).read_bytes()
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
    # argparse has no public way to look a flag up.
    switches = {flag for a in parser._actions if a.nargs == 0 for flag in a.option_strings}
    spelt = (_spell(str(n), value, texts.get(n, value), switches) for n, value in values.items())
    return [word for words in spelt for word in words]


def _spell(name: str, value: Any, text: Any, switches: set[str]) -> list[str]:
    """`text` is the value as it was typed: YAML turns 1.10, 0123 and off into other things."""
    flag = "--" + name.replace("_", "-")
    if value is None or (isinstance(value, bool) and flag in switches):
        return [flag] if value else []
    if isinstance(value, list):
        return [flag, *map(str, text)] if value else []
    return [f"{flag}={json.dumps(value, default=str) if isinstance(value, dict) else text}"]

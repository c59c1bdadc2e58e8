"""--config: a YAML file whose keys are the names of flags."""

import argparse
import json
from pathlib import Path
from typing import Any

import msgspec


def read_config_file(path: str, parser: argparse.ArgumentParser) -> list[str]:
    """The command line that the file stands for."""
    try:
        settings = msgspec.yaml.decode(Path(path).read_bytes(), type=dict[str, Any])
    except OSError as error:
        parser.error(f"--config: cannot read {path}: {error.strerror}")
    except msgspec.DecodeError:  # its message quotes the file, which may hold a key
        parser.error(f"--config: {path} is not a YAML mapping from names of flags to values")
    if "config" in settings:
        parser.error(f"--config: {path} cannot name another such file")
    return [word for name, value in settings.items() for word in _spell(name, value)]


def _spell(name: str, value: Any) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, list):
        return [flag, *map(str, value)] if value else []
    return [f"{flag}={json.dumps(value, default=str) if isinstance(value, dict) else value}"]

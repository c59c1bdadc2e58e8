"""The table of formats. The flags read it on every rank, so a format is imported only for use."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from serve.text.tools.calls import ToolFormat

# From the names of --tool-call-parser to modules of this package. Without the flag, the first whose
# signature the template has.
TOOL_FORMATS = {
    "qwen3_coder": "qwen3_coder",
    "qwen": "hermes",
    "qwen25": "hermes",
    "hermes": "hermes",
    "llama3": "llama3",
    "mistral": "mistral",
    "deepseekv3": "deepseek_v3",
}


def load_tool_format(name: str) -> ToolFormat:
    return import_module(f"{__package__}.{TOOL_FORMATS[name]}").FORMAT


def detect_tool_format(template: str) -> str | None:
    for name in TOOL_FORMATS:
        if all(text in template for text in load_tool_format(name).signature):
            return name
    return None

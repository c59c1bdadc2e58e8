"""The table of formats."""

from serve.text.tools import deepseek_v3, hermes, llama3, mistral, qwen3_coder
from serve.text.tools.calls import ToolFormat

# By the names of --tool-call-parser. Without it, the first whose signature the template has.
TOOL_FORMATS = {
    "qwen3_coder": qwen3_coder.FORMAT,
    "qwen": hermes.FORMAT,
    "qwen25": hermes.FORMAT,
    "hermes": hermes.FORMAT,
    "llama3": llama3.FORMAT,
    "mistral": mistral.FORMAT,
    "deepseekv3": deepseek_v3.FORMAT,
}


def choose_tool_format(name: str | None, template: str) -> ToolFormat | None:
    if name:
        return TOOL_FORMATS[name]
    for format in TOOL_FORMATS.values():
        if all(text in template for text in format.signature):
            return format
    return None

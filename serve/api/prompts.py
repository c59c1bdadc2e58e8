"""A field that holds prompts: a text, a list of token ids, or a list of texts or of such lists.

It may hold millions of ids. They are decoded in slices, so that the GIL is never held for long.
"""

import re
from array import array

from msgspec import DecodeError, json

from serve.api.errors import BadField
from serve.api.sampling import not_in_vocabulary

SLICE_BYTES = 2**15
TEXTS = re.compile(rb'(\[\s*)?"')
LISTS_OF_IDS = re.compile(rb"\[\s*\[")
ID_SHAPES = "a list of token ids or a list of such lists"
PROMPT_SHAPES = f"a text, a list of texts, {ID_SHAPES}"


def holds_text(data: bytes) -> bool:
    return bool(TEXTS.match(data))


def decode_prompts(data: bytes, field: str, vocab_size: int) -> "list[str] | list[array[int]]":
    """`data` is one valid JSON value. The ids come as unsigned arrays."""
    if not holds_text(data):
        return decode_id_lists(data, field, vocab_size, PROMPT_SHAPES)
    try:
        texts = json.decode(data, type=str | list[str])
    except UnicodeDecodeError:
        raise BadField(field, "holds invalid Unicode") from None
    except DecodeError:
        raise BadField(field, f"must be {PROMPT_SHAPES}") from None
    return [texts] if isinstance(texts, str) else texts


def decode_id_lists(
    data: bytes, field: str, vocab_size: int, shapes: str = ID_SHAPES
) -> "list[array[int]]":
    """`shapes` is what the field may hold, in the words of an error."""
    try:
        if LISTS_OF_IDS.match(data):
            lists = data[1:-1].rstrip().removesuffix(b"]").split(b"]")
            return [_decode_ids(ids.lstrip(b", \t\r\n")) for ids in lists]
        return [_decode_ids(data[:-1])]
    except OverflowError:
        raise not_in_vocabulary(field, vocab_size) from None
    except (DecodeError, UnicodeDecodeError):
        raise BadField(field, f"must be {shapes}") from None


def _decode_ids(data: bytes) -> "array[int]":
    """`data` is a list without its closing bracket."""
    if not data.startswith(b"["):
        raise DecodeError
    ids, start = array("I"), 1  # fills four times as fast as a signed array, and refuses negatives
    while start < len(data):
        comma = data.find(b",", start + SLICE_BYTES)
        end = comma if comma > 0 else len(data)
        ids.fromlist(json.decode(b"[%b]" % data[start:end], type=list[int]))
        start = end + 1
    return ids

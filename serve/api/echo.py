"""A prompt as a completion repeats it."""

from collections.abc import Sequence
from itertools import accumulate

from msgspec import Struct

from serve.text.detokenizer import Detokenizer
from serve.text.tokenizer import Tokenizer


class Echo(Struct, frozen=True):
    text: str
    offsets: Sequence[int]  # of each token in the text


def make_echo(
    tokenizer: Tokenizer, tokens: Sequence[int], text: str | None, skips_special_tokens: bool
) -> Echo:
    """`text` is what the tokens were made of, if known. They may add to its start, as BOS does."""
    detokenizer = Detokenizer(tokenizer, skips_special_tokens and text is None)
    pieces = [*map(detokenizer.step, tokens), detokenizer.flush()]
    *offsets, _, length = accumulate(map(len, pieces), initial=0)
    if text is None:
        return Echo("".join(pieces), offsets)
    return Echo(text, [max(offset + len(text) - length, 0) for offset in offsets])

import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models
from transformers import PreTrainedTokenizerFast

from serve.text.detokenizer import MAX_HELD_TOKENS, Detokenizer
from serve.text.tokenizer import Tokenizer


def stream(tokenizer, tokens, skip_special_tokens=True):
    detokenizer = Detokenizer(tokenizer, skip_special_tokens)
    return [*map(detokenizer.step, tokens), detokenizer.flush()]


def spell(tokenizer, *pieces):
    return [tokenizer.backend.token_to_id(piece) for piece in pieces]


def test_a_character_that_spans_tokens_comes_whole(tokenizer):
    text = " a 🦜鱻 b"
    tokens = tokenizer.backend.encode(text, add_special_tokens=False).ids
    pieces = stream(tokenizer, tokens)
    assert "" in pieces[:-1]
    assert "".join(pieces) == text
    assert b"".join(map(tokenizer.token_bytes, tokens)) == text.encode()


def test_the_first_token_keeps_its_leading_space(sentencepiece):
    assert stream(sentencepiece, spell(sentencepiece, "▁b", "▁a")) == [" b", " a", ""]


def test_special_tokens_are_skipped_unless_wanted(sentencepiece):
    tokens = spell(sentencepiece, "</s>", "▁b", "<think>")
    assert "".join(stream(sentencepiece, tokens)) == " b<think>"
    assert "".join(stream(sentencepiece, tokens, skip_special_tokens=False)) == "</s> b<think>"


def test_an_unfinished_character_ends_as_a_replacement(sentencepiece):
    assert stream(sentencepiece, spell(sentencepiece, "a", "<0xE4>")) == ["a", "", "\ufffd"]


def test_an_invalid_byte_leaves_the_character_before_it_alone(sentencepiece):
    tokens = spell(sentencepiece, "<0xC3>", "<0xA9>", "<0xFF>", "a", "▁b")
    assert "".join(stream(sentencepiece, tokens)) == "é\ufffda b"


def test_a_run_of_invalid_bytes_is_not_held_for_ever(sentencepiece):
    pieces = stream(sentencepiece, spell(sentencepiece, "<0xFF>") * MAX_HELD_TOKENS)
    assert "".join(pieces[:-1]) == "\ufffd" * MAX_HELD_TOKENS


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 300) | st.integers(0, 50000), max_size=30))
def test_any_tokens_stream_as_they_decode(pretrained, byte_level, tokens):
    expected = pretrained.backend_tokenizer.decode(tokens, skip_special_tokens=True)
    assert "".join(stream(byte_level, tokens)) == expected


def test_a_decoder_that_needs_context_gets_it():
    backend = tokenizers.Tokenizer(models.BPE({"a</w>": 0, "b": 1}, [], end_of_word_suffix="</w>"))
    backend.decoder = decoders.BPEDecoder()
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))
    assert "".join(stream(tokenizer, [1, 1, 0, 0])) == " bba a"

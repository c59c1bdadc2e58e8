import pytest
from transformers import AutoTokenizer

from serve.grammar.vocabulary import Vocabulary
from serve.text.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.fixture(scope="session")
def vocabulary(tokenizer):
    """Wider than the tokenizer, and with two EOS ids."""
    return Vocabulary(tokenizer, tokenizer.backend.get_vocab_size() + 77, {0, 2})

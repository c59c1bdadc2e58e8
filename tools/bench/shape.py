"""A model folder with a real model's dimensions and no weights, for `--load-format dummy`.

The tokenizer is a byte-level BPE as large as the vocabulary, in which every id past the first 256
is a short word, so that each generated token costs a real detokenization and a real stream event.
"""

import itertools
import json
import string
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SHAPES = {path.stem: path for path in sorted(Path(__file__).with_name("shapes").glob("*.json"))}
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def word_tokenizer(size: int) -> Tokenizer:
    letters = string.ascii_lowercase
    words = ("".join(w) for n in range(1, 5) for w in itertools.product(letters, repeat=n))
    spaced = ["Ġ" + word for word in itertools.islice(words, size - 257)]
    pieces = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *spaced]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [(word[:-1], word[-1]) for word in spaced]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def write_shape(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config = json.loads(SHAPES[name].read_text())
    # Without a version, Transformers may warn that a large tokenizer is a faulty one of Mistral's.
    config |= {"bos_token_id": 0, "eos_token_id": 0, "transformers_version": "5.0.0"}
    (folder / "config.json").write_text(json.dumps(config))
    word_tokenizer(config["vocab_size"]).save(str(folder / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|endoftext|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))

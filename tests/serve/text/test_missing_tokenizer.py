import pytest
import transformers

from serve.text.tokenizer import load_tokenizer


@pytest.mark.parametrize("family", ["Qwen2", "Qwen3", "Llama", "Mistral"])
def test_a_checkpoint_without_tokenizer_files_is_refused(tmp_path, family):
    getattr(transformers, f"{family}Config")().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="tokenizer"):
        load_tokenizer(tmp_path, trust_remote_code=False)

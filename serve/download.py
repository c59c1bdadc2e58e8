"""From a folder or a Hub id to the files of a checkpoint."""

import errno
import hashlib
from functools import partial
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants, errors, snapshot_download

from launch.errors import LaunchError
from serve.config import Config

CONFIG_FILES = ("config.json", "generation_config.json")
TOKENIZER_FILES = (
    *("tokenizer*", "vocab*", "merges.txt", "*tiktoken*"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template*"),
    "additional_chat_templates/*.jinja",
)
WEIGHT_FILES = ("*.safetensors", "*.safetensors.index.json")
PICKLED_FILES = ("pytorch_model*.bin", "pytorch_model.bin.index.json")  # without those
OTHER_FORMATS = ("consolidated*",)  # the same weights again, for other runtimes
SAMPLE_BYTES = 64 * 1024
MAX_TIMEOUT_S = 24 * 3600
ONLY_CHECKPOINTS = (
    "Name the folder or Hub id of a whole Transformers checkpoint; "
    "GGUF files and LoRA adapters cannot be served"
)


class Folders(NamedTuple):
    model: Path
    tokenizer: Path


def find_config_folder(config: Config, *, may_download: bool) -> Path:
    """The model's folder, in which only the config need be there yet."""
    folder = _find(config, may_download, config.model_path, config.revision, ())
    if not (folder / "config.json").exists():
        raise LaunchError(f"{config.model_path} has no config.json. {ONLY_CHECKPOINTS}")
    return folder


def find_folders(config: Config, *, may_download: bool) -> Folders:
    find = partial(_find, config, may_download)
    if config.tokenizer_path in (None, config.model_path):
        files = *TOKENIZER_FILES, *_weight_patterns(config)
        folder = find(config.model_path, config.revision, files)
        return Folders(folder, folder)
    tokenizer = find(config.tokenizer_path, None, TOKENIZER_FILES)
    return Folders(find(config.model_path, config.revision, _weight_patterns(config)), tokenizer)


def find_draft_folder(config: Config, *, may_download: bool) -> Path | None:
    name, files = config.speculative_draft_model_path, ("tokenizer.json", *_weight_patterns(config))
    if name == config.model_path:
        return find_folders(config, may_download=may_download).model
    return _find(config, may_download, name, None, files) if name else None


def fingerprint(paths: list[Path]) -> dict[str, object]:
    """A digest of each file's end, which tells fine-tunes of one model apart at little cost."""
    digests: dict[str, object] = {}
    for path in paths:
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - SAMPLE_BYTES, 0))
            digests[path.name] = hashlib.blake2b(file.read(), digest_size=4).hexdigest()
    return digests


def cap_hub_timeout() -> None:
    """A mirror's setup may ask for years, which overflow the socket's wait."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_S)


def _weight_patterns(config: Config) -> tuple[str, ...]:
    return () if config.load_format == "dummy" else WEIGHT_FILES


def _find(
    config: Config, may_download: bool, name: str, revision: str | None, files: tuple[str, ...]
) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if folder.exists():
        raise LaunchError(f"{name} is a file. {ONLY_CHECKPOINTS}")
    code = ("*.py",) if config.trust_remote_code else ()
    patterns = [*CONFIG_FILES, *code, *files]
    folder = _snapshot(name, revision, patterns, config.download_dir, may_download)
    lacks_weights = WEIGHT_FILES[0] in files and not any(folder.glob(WEIGHT_FILES[0]))
    if lacks_weights and config.load_format == "auto":
        return _find(config, may_download, name, revision, PICKLED_FILES)
    return folder


def _snapshot(
    name: str, revision: str | None, patterns: list[str], cache: str | None, may_download: bool
) -> Path:
    # A wildcard also matches a slash, and subfolders hold other variants of the model.
    nested = [pattern.replace("*", "*/*", 1) for pattern in patterns if "*" in pattern]
    cap_hub_timeout()
    try:
        folder = snapshot_download(
            name,
            revision=revision,
            cache_dir=cache,
            allow_patterns=patterns,
            ignore_patterns=[*OTHER_FORMATS, *nested],
            local_files_only=not may_download,
        )
    except Exception as error:  # the HTTP and Xet clients each raise kinds of their own
        raise LaunchError(f"{name} {_explain(error, revision)}") from error
    return Path(folder)


def _explain(error: Exception, revision: str | None) -> str:
    sign_in = "set HF_TOKEN or run `hf auth login`"
    match error:
        case errors.HFValidationError():
            return "is neither a folder nor a Hub id, which has the form OWNER/NAME. Check the path"
        case errors.GatedRepoError():
            return f"is gated. Accept its terms on the Hub, then {sign_in}"
        case errors.RepositoryNotFoundError():
            return (
                f"is neither a folder nor a model on the Hub. Check it; if it is private, {sign_in}"
            )
        case errors.RevisionNotFoundError():
            return f"has no revision {revision}. Check --revision"
        case errors.LocalEntryNotFoundError() if constants.HF_HUB_OFFLINE:
            return "is neither a folder nor in the cache. Unset HF_HUB_OFFLINE to download it"
        case OSError() if error.filename or error.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"cannot be stored: {error}. Choose another --download-dir or HF_HOME"
    detail = " ".join(str(error.__cause__ or error).split()).rstrip(".")
    return (
        f"is not a folder, and downloading it failed: {detail}. Check the name, the network and "
        "any proxy, or name a local copy"
    )

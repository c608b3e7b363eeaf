"""Find a model's files in a directory, or download them from one commit on Hugging Face."""

import glob
import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

# It is optional, and `require_package` reports that it is missing where it is needed.
if find_spec("huggingface_hub"):
    lazy import huggingface_hub

_HUB_NAME = re.compile(r"(?P<repository>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>.+))?")
_WEIGHTS_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_SETTINGS_FILES = [
    *("config.json", "adapter_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
]


class ModelFiles(NamedTuple):
    """A directory that has a model's JSON files. The other fields are `None` for a local one."""

    directory: Path
    repository: str | None = None
    commit: str | None = None

    def fetch_weights(self) -> Path:
        """Return the directory, with the files that transformers would read the weights from."""
        if self.repository is None:
            return self.directory
        directory = _download_files(self.repository, self.commit, [_WEIGHTS_FILE, _INDEX_FILE])
        if (directory / _WEIGHTS_FILE).exists() or not (directory / _INDEX_FILE).exists():
            return directory
        weight_map = read_json_object(directory / _INDEX_FILE).get("weight_map")
        if not isinstance(weight_map, dict):
            raise ValueError(f"{_INDEX_FILE} must have a weight_map of file names")
        shard_patterns = sorted({glob.escape(str(shard)) for shard in weight_map.values()})
        return _download_files(self.repository, self.commit, shard_patterns)


def fetch_settings(name: str, revision: str | None) -> ModelFiles:
    """Resolve a directory, REPOSITORY or REPOSITORY@REVISION. Download no weights."""
    if name and (path := Path(name)).exists():
        if not path.is_dir():
            raise ValueError("it is a file: pass the directory that contains config.json")
        if revision is not None:
            raise ValueError(f"it is a directory, which has no revisions; got {revision=}: omit it")
        return ModelFiles(path)
    if not (match := _HUB_NAME.fullmatch(name)):
        raise ValueError("no such directory")
    if match["revision"]:
        if revision is not None:
            raise ValueError(f"the name has a revision, and so has {revision=}: pass only one")
        revision = match["revision"]
    directory = _download_files(match["repository"], revision, _SETTINGS_FILES)
    # The cache names each snapshot directory after its commit.
    return ModelFiles(directory, match["repository"], commit=directory.name)


def _download_files(repository: str, revision: str | None, patterns: list[str]) -> Path:
    require_package("huggingface_hub")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repository, revision=revision, allow_patterns=patterns
            )
        )
    except Exception as error:  # Its errors and those of its HTTP client have no common base.
        cause = " ".join(str(error).split())
        raise ValueError(
            f"it is not a directory, and the download from Hugging Face failed: {cause}"
        ) from None


def require_package(name: str) -> None:
    if not find_spec(name):
        raise ValueError(
            f"the package {name} is not installed: install jfloat's extra `hub`, or run "
            "pip install huggingface_hub 'tokenizers<1'"
        )


def read_json_object(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(
            f"the model has no {path.name}: write one with save_pretrained in transformers"
        )
    try:
        contents = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path.name} must be a JSON object; got {type(contents).__name__}")
    return contents

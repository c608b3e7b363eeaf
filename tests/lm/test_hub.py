import json
import shutil
from fnmatch import fnmatchcase

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

import jfloat as jf
from tests.cli.helpers import run_command
from tests.lm.reference import CONFIG, make_random_tensors, write_model

OLD_COMMIT, NEW_COMMIT = "a" * 40, "b" * 40
TENSORS = make_random_tensors(CONFIG)


class MockHub:
    """A repository with two commits. Its main branch moves to the new one after any download."""

    def __init__(self, directory):
        self.directory, self.downloaded_files = directory, set()
        self.references = {None: OLD_COMMIT, "v2": NEW_COMMIT}
        write_model(directory / OLD_COMMIT)
        new_tensors = {name: 2 * tensor for name, tensor in TENSORS.items()}
        write_model(directory / NEW_COMMIT, CONFIG | {"rope_theta": 50}, new_tensors)

    def download_snapshot(self, repo_id, *, revision, allow_patterns):
        commit = self.references.get(revision, revision)
        self.references[None] = NEW_COMMIT
        (snapshot := self.directory / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
        for path in (self.directory / commit).iterdir():
            if any(fnmatchcase(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
                self.downloaded_files.add(path.name)
        return str(snapshot)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = MockHub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.download_snapshot)
    return hub


def assert_model_is_from_commit(model, commit):
    rope_theta, factor = (10_000, 1) if commit == OLD_COMMIT else (50, 2)
    assert (model.revision, model.config.rope_theta) == (commit, rope_theta)
    norm = model.variables["params"]["norm"]["scale"]
    np.testing.assert_array_equal(norm, factor * TENSORS["model.norm.weight"])


@pytest.mark.parametrize(
    ("name", "revision", "commit"),
    [
        ("some/model", None, OLD_COMMIT),
        ("some/model", "v2", NEW_COMMIT),
        ("some/model@v2", None, NEW_COMMIT),
        (f"model@{OLD_COMMIT}", None, OLD_COMMIT),
    ],
)
def test_all_files_come_from_one_commit(hub, name, revision, commit):
    assert_model_is_from_commit(jf.lm.load_pretrained(name, revision=revision), commit)


@pytest.mark.parametrize("has_single_file", [False, True])
def test_only_weights_that_transformers_reads_are_downloaded(hub, has_single_file):
    directory, shards = hub.directory / OLD_COMMIT, ["part[0].safetensors", "weights.safetensors"]
    weight_map = {name: shards[index % 2] for index, name in enumerate(TENSORS)}
    for shard in shards:
        save_file({n: x for n, x in TENSORS.items() if weight_map[n] == shard}, directory / shard)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    if not has_single_file:
        (directory / "model.safetensors").rename(directory / "model-unlisted.safetensors")
    assert_model_is_from_commit(jf.lm.load_pretrained("some/model"), OLD_COMMIT)
    weight_files = sorted(name for name in hub.downloaded_files if name.endswith(".safetensors"))
    assert weight_files == (["model.safetensors"] if has_single_file else shards)


def test_config_is_checked_before_weights_are_downloaded(hub):
    write_model(hub.directory / OLD_COMMIT, CONFIG | {"model_type": "gpt2"})
    with pytest.raises(ValueError, match="gpt2"):
        jf.lm.load_pretrained("some/model")
    assert hub.downloaded_files == {"config.json", "tokenizer.json"}


def test_invalid_name_or_revision_raises(hub):
    with pytest.raises(ValueError, match="no such directory"):
        jf.lm.load_pretrained(hub.directory / "missing")
    with pytest.raises(ValueError, match="directory, which has no revisions"):
        jf.lm.load_pretrained(hub.directory / OLD_COMMIT, revision="v2")
    with pytest.raises(ValueError, match="pass only one"):
        jf.lm.load_pretrained("some/model@v2", revision="v2")
    with pytest.raises(ValueError, match="download from Hugging Face failed"):
        jf.lm.load_pretrained("some/model@unknown")


def test_directory_name_may_contain_at_sign(hub, monkeypatch):
    monkeypatch.chdir(hub.directory)
    assert jf.lm.load_pretrained(write_model(hub.directory / "model@v2").name).revision is None
    assert not hub.downloaded_files


def test_eval_takes_revision_and_reports_commit(hub):
    output = run_command("eval some/model@v2 fp32 --tokens 8 --json")
    assert json.loads(output)["runs"][0]["revision"] == NEW_COMMIT

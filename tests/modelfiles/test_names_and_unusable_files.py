"""A name stays with its file, and a file that would give wrong answers is not served."""

import json
import os
import random
from datetime import UTC, datetime

import pytest

from proxy.config.schema import Config
from proxy.fleet.folder_backends import with_folder_backends
from proxy.modelfiles.folders import usual_folders
from proxy.modelfiles.survey import Surveyor
from tests.modelfiles.test_folders import survey
from tests.support.gguf_files import write_model

MIB = 1 << 20


def paths_by_name(folder, surveyor):
    models, _ = survey(folder, surveyor)
    return {name: os.path.relpath(each.path, folder) for name, each in models.items()}


def commands_in(folder):
    config = Config.model_validate({"folders": str(folder)})
    found = with_folder_backends(config, Surveyor().survey(config), [], datetime.now(UTC))
    return {name: " ".join(backend.command) for name, backend in found.backends.items()}


@pytest.mark.parametrize("absent", ["models", "models/a", "models/a/X.gguf"])
def test_a_name_waits_for_its_file(tmp_path, absent):
    folder, surveyor = tmp_path / "models", Surveyor()
    for name, size in (("a", MIB), ("b", 2 * MIB)):
        write_model(folder / name / "X.gguf", size)
        names = paths_by_name(folder, surveyor)
    assert names == {"X": "a/X.gguf", "b/X": "b/X.gguf"}
    (tmp_path / absent).rename(tmp_path / "away")
    assert "X" not in paths_by_name(folder, surveyor)
    (tmp_path / "away").rename(tmp_path / absent)
    (folder / "a/X.gguf").unlink()
    write_model(folder / "c/X.gguf", 3 * MIB)
    assert paths_by_name(folder, surveyor).keys() == {"b/X", "c/X"}
    write_model(folder / "a/X.gguf", 4 * MIB)
    assert paths_by_name(folder, surveyor) == names | {"c/X": "c/X.gguf"}


def test_a_name_follows_a_file_that_is_moved(tmp_path):
    file, surveyor = write_model(tmp_path / "a/X.gguf"), Surveyor()
    paths_by_name(tmp_path, surveyor)
    file.parent.rename(tmp_path / "b")
    assert paths_by_name(tmp_path, surveyor) == {"X": "b/X.gguf"}


def test_a_fine_tune_of_the_same_size_is_not_taken_for_the_moved_file(tmp_path):
    file, surveyor = with_weights(tmp_path / "a/X.gguf"), Surveyor()
    paths_by_name(tmp_path, surveyor)
    file.unlink()
    with_weights(tmp_path / "c/X.gguf", seed=2)
    assert paths_by_name(tmp_path, surveyor) == {"c/X": "c/X.gguf"}


def with_weights(path, seed=1):
    layers = {
        f"blk.{n}.{part}.weight": MIB // 2 for n in range(8) for part in ("attn_norm", "ffn_up")
    }
    write_model(path, 2 * MIB, tensors=layers)
    with path.open("r+b") as file:
        file.seek(-10 * MIB, os.SEEK_END)
        file.write(random.Random(seed).randbytes(10 * MIB))
    return path


@pytest.mark.parametrize(
    ("start", "end"), [(1, 0), (9, 0), (9.8, 0), (3.3, 6), (0.01, 0), (0.5, 9)]
)
def test_an_unfinished_download_is_not_served_until_it_is_whole(tmp_path, start, end):
    """Zeros run from `start` MiB after its beginning to `end` MiB before its end."""
    content = bytearray((path := with_weights(tmp_path / "X.gguf")).read_bytes())
    first, last = int(start * MIB), len(content) - end * MIB
    path.write_bytes(content[:first] + bytes(last - first) + content[last:])
    models, found = survey(tmp_path, surveyor := Surveyor())
    assert (models, "unfinished download" in found.warnings[0]) == ({}, True)
    path.write_bytes(content)
    survey(tmp_path, surveyor)  # It is read again only once it has stopped changing.
    assert list(survey(tmp_path, surveyor)[0]) == ["X"]


def test_the_spare_rows_of_a_table_may_be_zero(tmp_path):
    with with_weights(tmp_path / "X.gguf").open("r+b") as file:
        file.seek(-8 * MIB - 90_000, os.SEEK_END)
        file.write(bytes(90_000))
    assert list(survey(tmp_path)[0]) == ["X"]


def test_what_a_header_leaves_open_is_settled_by_the_kind_of_model(tmp_path):
    write_model(tmp_path / "Qwen3-Embedding.gguf", 64, "qwen3")
    write_model(tmp_path / "bge.gguf", 64, "bert")
    write_model(tmp_path / "Qwen3-Reranker.gguf", 64, "qwen3")
    write_model(tmp_path / "draft.gguf", 64, "gemma4-assistant")
    write_model(tmp_path / "sliding.gguf", 64, "gemma3", {"attention.sliding_window": 1024})
    write_model(tmp_path / "dense.gguf", 64)
    commands = commands_in(tmp_path)
    assert commands.keys() == {"Qwen3-Embedding", "bge", "sliding", "dense"}
    assert "--pooling last" in commands["Qwen3-Embedding"] and "--pooling mean" in commands["bge"]
    assert [name for name, each in commands.items() if "--slot-save-path" in each] == ["dense"]
    warnings = " ".join(survey(tmp_path)[1].warnings)
    assert "--pooling last" in warnings and "Get a newer conversion" in warnings


def test_llamacpps_one_program_serves_where_there_is_no_llama_server(tmp_path, monkeypatch):
    write_model(tmp_path / "X.gguf")
    monkeypatch.setenv("PATH", str(tmp_path))
    for program, command in (("llama", "llama serve "), ("llama-server", "llama-server ")):
        (tmp_path / program).touch(0o755)
        assert commands_in(tmp_path)["X"].startswith(command)


def test_lm_studios_folder_is_found_where_it_was_moved_to(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("big disk", ".lmstudio"):
        (tmp_path / name).mkdir()
    settings = {"downloadsFolder": str(tmp_path / "big disk")}
    (tmp_path / ".lmstudio/settings.json").write_text(json.dumps(settings))
    assert tmp_path / "big disk" in usual_folders()

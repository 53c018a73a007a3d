import os
import random
from pathlib import Path

import pytest

from proxy.config.schema import Config
from proxy.modelfiles.headers import Header, HeaderCache
from proxy.modelfiles.memory import VramEstimator
from proxy.modelfiles.survey import Surveyor
from tests.modelfiles.test_memory import flags_of
from tests.support.gguf_files import SHAPE, write_gguf, write_model, write_projector


def survey(folder, surveyor=None, **settings):
    config = Config.model_validate({"folders": {"path": str(folder), **settings}})
    found = (surveyor or Surveyor()).survey(config)
    return found.models[str(folder)], found


def projectors(models):
    return {name: each.projector and Path(each.projector).name for name, each in models.items()}


def test_a_folder_as_people_keep_it(tmp_path):
    vocabulary = {"tokenizer.ggml.tokens": [f"token {n}" for n in range(3000)]}
    write_model(tmp_path / "Qwen3-8B-Q4_K_M.gguf", **vocabulary)
    write_model(tmp_path / "deep/er/模型 one.GGUF", **vocabulary)
    old = {"general.architecture": "llama", **{f"llama.{k}": v for k, v in SHAPE.items()}}
    write_gguf(tmp_path / "old.gguf", old, {"a": 64}, version=2)
    write_model(tmp_path / "Q8_0/big-Q8_0-00001-of-00002.gguf", 3 << 20)
    write_gguf(tmp_path / "Q8_0/big-Q8_0-00002-of-00002.gguf", {}, {"rest": 2 << 20})
    write_model(tmp_path / "bge.gguf", 64, "bert", {"pooling_type": 2})
    write_model(tmp_path / "Qwen3-Embedding.gguf", 64, "qwen3", {"pooling_type": 3})
    write_model(tmp_path / "jina.gguf", 64, "bert", tensors={"cls.output.weight": 64})
    write_model(
        tmp_path / "ranker.gguf", 64, "qwen3", {"pooling_type": 4}, {"cls.output.weight": 64}
    )
    write_model(tmp_path / "Model-imatrix-Q4.gguf")
    write_model(tmp_path / "skip-me.gguf")
    for name in ("mtp-Qwen3-8B.gguf", ".cache/part.gguf", "._old.gguf", "new.gguf.part"):
        write_model(tmp_path / name)
    write_model(tmp_path / "lora.gguf", **{"general.type": "adapter"})
    write_gguf(tmp_path / "flux1-dev.gguf", {"general.architecture": "flux"}, {"a": 64})
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    models, found = survey(tmp_path, exclude="skip-*")
    assert {name: each.kind for name, each in models.items()} == {
        **dict.fromkeys(
            ("Qwen3-8B-Q4_K_M", "模型 one", "old", "big-Q8_0", "Model-imatrix-Q4"), "chat"
        ),
        **dict.fromkeys(("bge", "Qwen3-Embedding"), "embedding"),
        **dict.fromkeys(("jina", "ranker"), "reranking"),
    }
    assert found.headers[models["big-Q8_0"].path].size == 5 << 20
    assert {found.headers[models[n].path].vocabulary for n in ("Qwen3-8B-Q4_K_M", "模型 one")} == {
        3000
    }
    assert found.warnings == []


def test_what_is_half_there_is_a_warning_until_it_is_whole(tmp_path):
    os.truncate(write_model(tmp_path / "half.gguf", 1 << 20), 1 << 19)
    os.truncate(write_model(tmp_path / "stump.gguf"), 100)
    write_model(tmp_path / "split-00001-of-00002.gguf")
    write_model(tmp_path / "aria.gguf").with_suffix(".gguf.aria2").touch()
    (tmp_path / "page.gguf").write_text("<html>404</html>")
    (tmp_path / "gone.gguf").symlink_to(tmp_path / "nowhere")
    os.mkfifo(tmp_path / "pipe.gguf")
    models, found = survey(tmp_path, surveyor := Surveyor())
    assert models == {}
    assert [
        each.removeprefix(f"{tmp_path}/").replace(" is not served", "") for each in found.warnings
    ] == [
        "aria.gguf: it is still being downloaded",
        "gone.gguf: it does not exist",
        "half.gguf: it has only 49% of its bytes",
        "page.gguf: it does not begin as a GGUF file does",
        "pipe.gguf: it is not a file",
        "split-00001-of-00002.gguf: its part split-00002-of-00002.gguf is unusable: "
        "it does not exist",
        "stump.gguf: its header is cut short or damaged",
    ]
    write_model(tmp_path / "half.gguf")
    write_gguf(tmp_path / "split-00002-of-00002.gguf", {}, {"rest": 64})
    survey(tmp_path, surveyor)  # a file that is still changing is left alone
    assert set(survey(tmp_path, surveyor)[0]) == {"half", "split"}


def test_no_damage_to_a_header_is_more_than_a_warning(tmp_path):
    shape = {"attention.head_count_kv": [8] * 32, "attention.sliding_window": 512}
    tokens = {"tokenizer.ggml.tokens": ["a"] * 1100}
    whole, chance = (
        write_model(tmp_path / "m.gguf", 64, "gemma3", shape, **tokens).read_bytes(),
        random.Random(1),
    )
    for number in range(300):
        damaged = bytearray(whole)
        for _ in range(chance.randint(1, 3)):
            damaged[chance.choice([*range(620), *range(-160, 0)])] = chance.choice(
                [0, 1, 8, 9, 255]
            )
        (tmp_path / f"{number}.gguf").write_bytes(damaged)
    read = HeaderCache().of(map(str, tmp_path.iterdir())).values()
    usable = [each for each in read if isinstance(each, Header)]
    assert 30 < len(usable) < 290
    for header in usable:
        estimator = VramEstimator(flags_of("-c {context}"), header)
        assert estimator.at(estimator.largest_context(1 << 34) or 4096).total >= 0


def test_the_cache_of_hugging_face(tmp_path):
    def add(repository, revision, name, write=write_model):
        root = tmp_path / f"models--{repository}"
        blob, link = (
            write(root / "blobs" / f"{revision}{len(name)}"),
            root / "snapshots" / revision / name,
        )
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs/main").write_text("new")

    add("org--gemma-GGUF", "new", "gemma-Q4_0.gguf")
    add("org--gemma-GGUF", "old", "gemma-Q4_0.gguf")
    add("org--gemma-GGUF", "old", "UD-Q2_K_XL/gemma-UD-Q2_K_XL.gguf")
    add("org--gemma-GGUF", "old", "mmproj-F16.gguf", write_projector)
    models, _ = survey(tmp_path, surveyor := Surveyor())
    assert projectors(models) == dict.fromkeys(
        ("gemma-Q4_0", "gemma-UD-Q2_K_XL"), "mmproj-F16.gguf"
    )
    assert models["gemma-Q4_0"].path.endswith("snapshots/new/gemma-Q4_0.gguf")
    add("another--copy", "new", "gemma-Q4_0.gguf")
    for again in (survey(tmp_path, surveyor)[0], survey(tmp_path)[0]):
        assert again["gemma-Q4_0"] == models["gemma-Q4_0"]
        assert again["copy/gemma-Q4_0"].projector is None


@pytest.mark.parametrize(
    ("files", "pairs"),
    [
        (
            [
                "gemma-3-12b-it-Q4_K_M",
                "llama-8b",
                "mmproj-gemma-3-12b-it-f32",
                "mmproj-gemma-3-12b-it-f16",
            ],
            {"gemma-3-12b-it-Q4_K_M": "mmproj-gemma-3-12b-it-f16.gguf", "llama-8b": None},
        ),
        (
            ["pub/vl/vl-Q4_0", "pub/vl/vl-Q8_0", "pub/vl/mmproj-model-f16", "pub/text/text-Q4_0"],
            {
                "vl-Q4_0": "mmproj-model-f16.gguf",
                "vl-Q8_0": "mmproj-model-f16.gguf",
                "text-Q4_0": None,
            },
        ),
        (["wide", "narrow", "mmproj-F16"], {"wide": "mmproj-F16.gguf", "narrow": None}),
        (["one", "other", "mmproj-F16"], {"one": None, "other": None}),
    ],
)
def test_a_projector_goes_only_with_its_own_model(tmp_path, files, pairs):
    for name in files:
        path = tmp_path / f"{name}.gguf"
        width = {"embedding_length": 2048} if name == "narrow" else {}
        write_projector(path) if "mmproj" in name else write_model(path, shape=width)
    assert projectors(survey(tmp_path)[0]) == pairs

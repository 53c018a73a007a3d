import pytest

from proxy.modelfiles.headers import Header
from proxy.modelfiles.hub_names import HubName
from proxy.modelfiles.memory import Room
from proxy.pulling.job import PullError
from proxy.pulling.quantisations import best_of, named_by
from tests.support.cards import GIB
from tests.support.gguf_files import SHAPE

# Its cache takes 8 GiB with an agent's window.
HEADER = Header({"general.architecture": "llama"} | {f"llama.{k}": v for k, v in SHAPE.items()}, 0)
SIZES = {
    "M-8B-UD-IQ1_S.gguf": 1.1,
    "MTP/M-8B-Q8_0-MTP.gguf": 0.2,
    "M-8B-UD-IQ2_M.gguf": 3,
    "M-8B-Q4_K_M.gguf": 5,
    "M-8B-UD-Q4_K_XL.gguf": 5.2,
    "Q8_0/M-8B-Q8_0-00001-of-00002.gguf": 5,
    "Q8_0/M-8B-Q8_0-00002-of-00002.gguf": 4,
    "M-8B-Q6_K-00001-of-00002.gguf": 1,
    "M-8B-BF16.gguf": 16,
    "imatrix_unsloth.gguf": 0.01,
    "mtp-M-8B-Q4_0.gguf": 0.1,
    "M-0.5B-draft-Q4_0.gguf": 0.3,
}


def offered(name="a/b", sizes=SIZES):
    return named_by(HubName.of(name), {path: int(gib * GIB) for path, gib in sizes.items()})


@pytest.mark.parametrize(
    ("cards", "memory", "label", "words"),
    [
        ((80,), 32, "Q8_0", "hardly better"),
        ((9, 9), 32, "Q8_0", "the cards have 18.0 GiB"),
        ((14,), 32, "UD-Q4_K_XL", "Q8_0 would need 17."),
        ((), 12, "UD-IQ2_M", "half of the main memory is 12.0 GiB"),
        ((9.3,), 32, "Q4_K_M", "None fits with 65,536"),
        ((4,), 32, "UD-Q4_K_XL", "partly on the CPU"),
    ],
)
def test_the_best_that_fits_is_taken_with_its_reason(cards, memory, label, words):
    room = Room(tuple(int(each * GIB) for each in cards), memory * GIB)
    chosen, why = best_of(offered(), HEADER, room, "a/b")
    assert (chosen.label, words in why) == (label, True), why


def test_a_model_that_is_too_large_is_taken_only_by_its_full_name():
    with pytest.raises(PullError, match=r"too large.*turnout pull a/b:UD-IQ2_M"):
        best_of(offered(), HEADER, Room((), 4 * GIB), "a/b")


@pytest.mark.parametrize(
    "name",
    [
        "a/b:UD-Q4_K_XL",
        " a/b:q4_k_xl ",
        "hub.example/a/b:Q4_K_XL",
        "a/b:M-8B-UD-Q4_K_XL.gguf",
        "https://hub.example/a/b/blob/main/M-8B-UD-Q4_K_XL.gguf",
        "https://hub.example/a/b/resolve/main/M-8B-UD-Q4_K_XL.gguf?download=true",
    ],
)
def test_a_name_as_people_paste_it(name):
    assert HubName.of(name).repository == "a/b"
    assert [each.path for each in offered(name)] == ["M-8B-UD-Q4_K_XL.gguf"]


@pytest.mark.parametrize("name", ["llama3", "llama3:8b", "../a/b", "a/b/c/d", "/a/b", "a/" * 9999])
def test_other_names_are_none(name):
    assert HubName.of(name) is None


def test_parts_and_the_plainest_projector_come_along():
    projectors = dict.fromkeys(("mmproj-F32.gguf", "mmproj-F16.gguf", "other/mmproj-F16.gguf"), 1)
    (chosen,) = offered("a/b:Q8_0", SIZES | projectors)
    assert chosen.files == ["mmproj-F16.gguf", *(path for path in SIZES if "Q8_0/" in path)]


def test_each_of_several_models_gets_its_own_projector():
    files = ("A-7B-Q4_0.gguf", "A-13B-Q4_0.gguf", "mmproj-A-7B-f16.gguf", "mmproj-A-13B-f16.gguf")
    assert offered("a/b:A-7B-Q4_0", dict.fromkeys(files, 1))[0].projector == files[2]


@pytest.mark.parametrize(
    ("name", "sizes", "words"),
    [
        ("a/b:Q6_K", SIZES, "has no `Q6_K`. Choose from: UD-IQ1_S, UD-IQ2_M, Q4_K_M"),
        ("a/b", {"one-Q4_0.gguf": 1, "two-Q4_0.gguf": 1}, "several models.*one-Q4_0, two-Q4_0"),
        ("a/b", {"mmproj-F16.gguf": 1}, "no GGUF model"),
    ],
)
def test_a_doubt_names_the_choices(name, sizes, words):
    with pytest.raises(PullError, match=words):
        offered(name, sizes)

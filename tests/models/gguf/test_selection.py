import pytest

from ekiden.errors import EkidenError
from ekiden.models.loader.gguf.selection import choose, models_in

FILES = [
    "README.md",
    "m-BF16.gguf",
    "m.f16.gguf",
    "mmproj-m-F16.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-Q6_K.gguf",
    "m-Q6_K-00001-of-00002.gguf",
    "m-Q6_K_L.gguf",
    "Q8_0/m-00001-of-00002.gguf",
    "Q8_0/m-00002-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        ("F16", "m.f16.gguf"),
        ("q6_k", "m-Q6_K.gguf"),
        ("Q8_0", "Q8_0/m-00001-of-00002.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("m-Q4_K_M.gguf", "m-Q4_K_M.gguf"),
    ],
)
def test_a_tag_is_a_whole_word_of_one_models_name(tag, name):
    assert choose("a/b", models_in(FILES), tag) == name


@pytest.mark.parametrize(
    ("files", "tag", "complaint"),
    [
        (FILES, "Q4_K_M", "several Q4_K_M files: m-Q4_K_M.gguf, m-UD-Q4_K_M.gguf"),
        (FILES, "Q4_K", "It has Q8_0, BF16, m-Q4_K_M.gguf, Q6_K, Q6_K_L, m-UD-Q4_K_M.gguf, F16"),
        (["model.safetensors"], "Q4_0", "has no GGUF model"),
    ],
)
def test_an_ambiguous_or_absent_tag_lists_the_choices(files, tag, complaint):
    with pytest.raises(EkidenError, match=complaint):
        choose("a/b", models_in(files), tag)

import sys

import pytest

from ekiden.config.options import make_options
from ekiden.errors import EkidenError
from ekiden.speech.config import read_file, read_pipeline
from ekiden.speech.weights import find_weights

CODEC = 'version = 1\n[codec]\ndecoder = "./mimi"\nfirst_tokens = [10, 20]\n'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "pipeline.toml"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "version is missing"),
        ("version = 2", "version is 2, but this Ekiden reads version 1"),
        ('{"version": 1}', "is not valid TOML: .*line 1"),
        ("version =\xa01", r"is not valid TOML: .*'version =.xa01'"),
        ('version = "1"', "version is wrong. Expected int, got str"),
        ("version = 1", "names nothing to speak with"),
        ("version = 1\nslots = 0", "slots is wrong. Expected int >= 1"),
        ('version = 1\nasync_chunks = "no"', "async_chunks is wrong. Expected bool, got str"),
        ("version = 1\nasync_chunk = false", "'async_chunk' is not .* Did you mean async_chunks"),
        (CODEC + "slots = 2", "'codec.slots' is not .* above the first table"),
        (CODEC + "top_p = 1", r"belongs under \[codec.sampling\]"),
        (CODEC + "sampling.top_p = 2", "codec.sampling.top_p is wrong. Expected float <= 1"),
        (CODEC.replace("20", "-1"), r"codec.first_tokens\[1\] is wrong"),
        (CODEC.replace("first_tokens", "#"), "codec.first_tokens is missing"),
        (CODEC + 'prompt = "Say it"', "codec.prompt has no {input}"),
        (CODEC + 'voices = ["a", "b"]', "codec.prompt has no {voice}"),
        (CODEC + "exact = false", "set codec.left_context_frames"),
        (CODEC + "[piper]", "piper and codec are both set"),
        ("#" * 70_000, "over the limit"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_mistake_gets_a_message_with_the_file_the_key_and_the_cause(path, text, message):
    path.write_text(text, "utf-8")
    with pytest.raises(EkidenError, match=rf"pipeline\.toml.* .*{message}"):
        read_pipeline(make_options(pipeline=str(path)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_editors_file_is_read_and_its_paths_are_relative_to_it(path, encoding, newline):
    path.write_text(CODEC + 'prompt = """\n{voice} é\n{input}"""', encoding, newline=newline)
    codec = read_file(path).codec
    assert (codec.decoder, codec.first_tokens) == (str(path.parent / "mimi"), (10, 20))
    assert codec.prompt_for("{voice} \\1", "tara") == "tara é\n{voice} \\1"


def test_voices_on_the_command_line_come_before_the_files(path):
    path.write_text('version = 1\nasync_chunks = false\npiper.voices = ["b", "a"]')
    pipeline = read_pipeline(make_options(pipeline=str(path), voice=("a",)))
    assert (pipeline.piper.voices, pipeline.async_chunks) == (("a", "b"), False)
    assert read_pipeline(make_options()) is None


def test_the_example_file_is_valid(pytestconfig):
    assert read_file(pytestconfig.rootpath / "examples" / "codec_pipeline.toml").codec is not None


def test_a_missing_extra_prints_the_command_that_installs_it(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    path.write_text(CODEC)
    for extra, options in {
        "speech": make_options(voice=("a",)),
        "codec": make_options(pipeline=str(path)),
    }.items():
        with pytest.raises(EkidenError, match=rf"pip install .*\[{extra}\]"):
            find_weights(read_pipeline(options))

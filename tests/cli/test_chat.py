import os
import pty
import re
import select
import signal
import subprocess

import pytest

from ekiden.cli.main import main
from tests.support.mocks import HANG, chat_server
from tests.support.servers import EKIDEN


def said(body):
    return [(message["role"], message["content"]) for message in body["messages"]]


@pytest.mark.slow
def test_a_piped_message_gets_the_apis_answer_and_nothing_else(lone):
    messages = [{"role": "user", "content": "Hello,\nwho are you?"}]
    reply = lone.client.chat.completions.create(
        model=lone.model, messages=messages, temperature=0, max_tokens=6
    )
    command = [*EKIDEN, "chat", "--url", lone.url, "--temperature", "0", "--max-tokens", "6"]
    typed = b"\xef\xbb\xbfHello,\r\nwho are you?\r\n"
    result = subprocess.run(command, input=typed, capture_output=True, timeout=60, check=True)
    assert result.stdout.decode() == reply.choices[0].message.content + "\n"
    assert result.stderr == b"(Cut off at the token limit.)\n"


def test_a_model_cannot_send_the_terminal_commands(capsys):
    pieces = ["a\x1b", "]52;c;eA==\x07", "\x9b2J\rb\x08\u202e", "\té\n", {"reasoning": "\x1b[5m"}]
    with chat_server(pieces) as (url, _):
        assert main(["chat", "--url", url, "Hi"]) == 0
    assert tuple(capsys.readouterr()) == (
        "a\\x1b]52;c;eA==\\x07\\x9b2Jb\\x08\\u202e\té\n",
        "\\x1b[5m\n\n",
    )


def test_reasoning_is_set_apart_from_the_answer(capsys):
    with chat_server([{"reasoning": "Hm"}, {"reasoning": "."}, "Yes", "."]) as (url, _):
        assert main(["chat", "--url", url, "Hi"]) == 0
    assert tuple(capsys.readouterr()) == ("Yes.\n", "Hm.\n\n")


def test_an_answer_that_breaks_off_is_an_error(capsys):
    with chat_server(["Half"], finish=None) as (url, _):
        assert main(["chat", "--url", url, "Hi"]) == 1
    assert "closed before the answer had ended" in capsys.readouterr().err


def test_ctrl_c_stops_an_answer_and_the_conversation_goes_on():
    # A run in the background ignores SIGINT, which children inherit. A handler they do not.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ours, theirs = pty.openpty()

    def type_until(keys, *texts):
        os.write(ours, keys)
        seen = b""
        while not all(text in seen for text in texts):
            assert select.select([ours], [], [], 30)[0], seen
            seen += os.read(ours, 4096)

    def refuse(body):
        return said(body)[-1] == ("user", "bad")

    with chat_server(["Once upon", HANG], refuse=refuse) as (url, bodies):
        command = [*EKIDEN, "chat", "--url", url, "--system-prompt", "Be brief."]
        process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
        try:
            type_until(b"", b"> ")
            type_until(b"bad\n", b"Not that.", b"> ")
            for line in (b"one\n", b"two\n", b"/clear\nthree\n"):
                type_until(line, b"Once upon")
                process.send_signal(signal.SIGINT)
                type_until(b"", b"(Stopped.)", b"> ")
            os.write(ours, b"/exit\n")
            assert process.wait(30) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    system = ("system", "Be brief.")
    assert said(bodies[2]) == [system, ("user", "one"), ("assistant", "Once upon"), ("user", "two")]
    assert said(bodies[3]) == [system, ("user", "three")]


@pytest.mark.parametrize(
    "command", ["serve", "route", "chat", "bench", "plan", "verify", "simulate"]
)
def test_each_command_has_examples(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"  ekiden {command}" in capsys.readouterr().out.split("examples:\n")[1]


@pytest.mark.parametrize(
    "command", ["serve", "route", "chat", "bench", "plan", "verify", "simulate"]
)
def test_each_commands_flags_are_documented(command, capsys, pytestconfig):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    usage = capsys.readouterr().out.split("examples:\n")[0]
    docs = pytestconfig.rootpath / "docs"
    manual = (docs / "flags.md").read_text() + (docs / "operating.md").read_text()
    flags = set(re.findall(r"--[a-z-]+", usage))
    assert not {flag for flag in flags - {"--help"} if f"`{flag}" not in manual}

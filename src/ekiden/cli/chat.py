"""Talk to a running server in the terminal."""

import argparse
import io
import os
import sys
from contextlib import suppress
from typing import TextIO

from ekiden.errors import EkidenError
from ekiden.terminal import printable

DEFAULT_URL = "http://127.0.0.1:8000"
MAX_INPUT_BYTES = 4 * 2**20

EXAMPLES = """examples:
  ekiden chat                                       a conversation; Ctrl-C stops an answer
  ekiden chat "What is a relay race?"               one answer, and exit
  ekiden chat Summarise this: - < notes.txt         - stands for standard input
  ekiden chat --url http://127.0.0.1:9000 --system-prompt "Answer in French."
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("message", nargs="*", metavar="MESSAGE", help="answer this and exit")
    add("--url", default=DEFAULT_URL, help=f"the server (default: {DEFAULT_URL})")
    add("--api-key", metavar="KEY", help="(default: $EKIDEN_API_KEY)")
    add("--model", metavar="NAME", help="the model to ask for (default: the first one listed)")
    add("--system-prompt", metavar="TEXT", help="a system message to start with")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: the server's)")
    add("--max-tokens", type=int, metavar="N", help="of each answer (default: all that fit)")
    add("--seed", type=int, metavar="S", help="the same seed gives the same answers")


def run(arguments: argparse.Namespace) -> int:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    conversation = _Conversation(arguments)
    if not arguments.message and sys.stdin.isatty():
        _run_interactive(conversation)
        return 0
    message = " ".join(_read_input() if word == "-" else word for word in arguments.message or "-")
    if not message.strip():
        raise EkidenError('The message is empty. Give one, as in: ekiden chat "Hello".')
    conversation.answer(message)
    return 0


class _Conversation:
    def __init__(self, arguments: argparse.Namespace) -> None:
        from ekiden.http_client import ApiClient

        key = arguments.api_key or os.environ.get("EKIDEN_API_KEY")
        self._api = ApiClient(arguments.url, key)
        self.model: str = arguments.model or self._api.first_model().id
        given = {name: getattr(arguments, name) for name in ("temperature", "max_tokens", "seed")}
        self._fields = {name: value for name, value in given.items() if value is not None}
        system = arguments.system_prompt
        self._system = [_message("system", system)] if system else []
        self.history: list[dict[str, str]] = []

    def answer(self, question: str) -> None:
        """Print the answer as it comes. What was printed is remembered, even after Ctrl-C."""
        user, parts = _message("user", question), list[str]()
        try:
            finish = self._stream([*self._system, *self.history, user], parts)
        finally:
            if parts:
                self.history += [user, _message("assistant", "".join(parts))]
                _write("" if parts[-1].endswith("\n") else "\n", sys.stdout)
        if finish is None:
            raise EkidenError("The connection closed before the answer had ended.")
        if finish == "length":
            _note("(Cut off at the token limit.)\n")

    def _stream(self, messages: list[dict[str, str]], parts: list[str]) -> str | None:
        from ekiden.http_client import ReplyDelta

        body = {"model": self.model, "messages": messages, "stream": True, **self._fields}
        finish, thinking = None, False
        with self._api.stream("/v1/chat/completions", body) as chunks:
            for choice in (choice for chunk in chunks for choice in chunk.choices or ()):
                delta, finish = choice.delta or ReplyDelta(), choice.finish_reason or finish
                if thought := delta.reasoning or delta.reasoning_content:
                    _note(thought)
                    thinking = True
                if thinking and (delta.content or finish):  # on a terminal, the two would run on
                    _note("\n\n")
                    thinking = False
                if delta.content:
                    parts.append(delta.content)
                    _write(printable(delta.content), sys.stdout)
        return finish


def _run_interactive(conversation: _Conversation) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  # gives `input` its line editing and history
    _note(f"Talking to {conversation.model}.\n")
    _note("Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D or /exit leaves.\n")
    while True:
        try:
            print()
            line = input("> ").strip()
        except (EOFError, KeyboardInterrupt):
            print()
            return
        if line in ("/exit", "/quit"):
            return
        try:
            if line == "/clear":
                conversation.history.clear()
            elif line:
                conversation.answer(line)
        except KeyboardInterrupt:
            _note("(Stopped.)\n")
        except EkidenError as error:
            _note(f"{error}\n")


def _read_input() -> str:
    content = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
    if len(content) > MAX_INPUT_BYTES:
        raise EkidenError(f"Standard input is over {MAX_INPUT_BYTES >> 20} MiB. Send a part of it.")
    return content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n").rstrip("\n")


def _message(role: str, text: str) -> dict[str, str]:
    # Bytes of a command line that are not text come as surrogates, which JSON cannot carry.
    return {"role": role, "content": text.encode(errors="replace").decode()}


def _note(text: str) -> None:
    """On standard error, so that a pipe gets the answer alone."""
    dim = (
        sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )
    _write(f"\x1b[2m{printable(text)}\x1b[0m" if dim else printable(text), sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    try:
        stream.write(text)
        stream.flush()
    except BrokenPipeError:  # from inside a request, this would be taken for the server's fault
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise SystemExit(141) from None

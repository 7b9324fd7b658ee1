"""The figures in docs/speech.md. Starts its own servers, so run it on an idle machine.

python benchmarks/speech.py first-audio
python benchmarks/speech.py listeners
"""

import argparse
import asyncio
import base64
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx

PCM_BYTES_PER_SECOND = 48_000
QUESTIONS = [
    "What is a relay race?",
    "Explain how a bicycle works.",
    "Tell me a story about a lighthouse.",
    "Why is the sky blue?",
    "How do I bake bread?",
]
TEXT = (
    "A relay race is run by a team. Each runner covers one leg of the road, and then hands a sash "
    "to the next. The fastest team is often the one that loses the least time in the hand-off, "
    "so they practise it every day. The race ends at the lake."
)


@dataclass
class Listener:
    """Plays each piece of audio as it arrives, with no buffer of its own."""

    asked: float = field(default_factory=time.perf_counter)
    first: float = 0.0  # these four are seconds after asking
    text_start: float = 0.0
    last: float = 0.0
    text_end: float = 0.0
    seconds: float = 0.0
    silence: float = 0.0

    def hear(self, pcm):
        self.last = time.perf_counter() - self.asked
        self.first = self.first or self.last
        self.silence = max(self.silence, self.last - self.first - self.seconds)
        self.seconds += len(pcm) / PCM_BYTES_PER_SECOND


@contextmanager
def serve(settings, flags):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pipeline.toml")
        path.write_text(f"version = 1\n{settings}\n")
        command = [sys.executable, "-m", "ekiden", "serve", "--port", "0", "--pipeline", path]
        with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True) as server:
            try:
                lines = (re.match(r"Ready at (\S+)", line) for line in server.stdout)
                yield next(filter(None, lines), None)[1]
            finally:
                server.terminate()


async def chat(http, question, tokens):
    body = {"messages": [{"role": "user", "content": question}], "modalities": ["text", "audio"]}
    body |= {"stream": True, "temperature": 0, "max_tokens": tokens, "min_tokens": tokens}
    listener = Listener()
    async with http.stream("POST", "/v1/chat/completions", json=body) as response:
        if response.status_code == 429:
            return None
        async for line in response.raise_for_status().aiter_lines():
            if line.startswith("data: {"):
                audio = json.loads(line[6:])["choices"][0]["delta"].get("audio", {})
                if "data" in audio:
                    listener.hear(base64.b64decode(audio["data"]))
                elif "transcript" in audio:
                    listener.text_end = time.perf_counter() - listener.asked
                    listener.text_start = listener.text_start or listener.text_end
    return listener


async def speak(http):
    listener, body = Listener(), {"input": TEXT, "response_format": "pcm"}
    async with http.stream("POST", "/v1/audio/speech", json=body) as response:
        if response.status_code == 429:
            return None
        async for pcm in response.raise_for_status().aiter_bytes():
            listener.hear(pcm)
    return listener


def connect(url):
    return httpx.AsyncClient(base_url=url, timeout=300, trust_env=False)


async def first_audio(flags, _):
    names = ("first token", "first audio", "last token", "last audio", "silence")
    print("async_chunks", *(f"{name:>12}" for name in names), " (seconds)")
    results = {"true": [], "false": []}
    # The two take turns, so that a drift in the machine's speed does not favour either.
    with serve("async_chunks = true", flags) as on, serve("async_chunks = false", flags) as off:
        async with connect(on) as early, connect(off) as late:
            for http in (early, late):
                await chat(http, "Hello.", 8)
            for question in QUESTIONS:
                results["true"].append(await chat(early, question, 120))
                results["false"].append(await chat(late, question, 120))
    for mode, runs in results.items():
        rows = [(run.text_start, run.first, run.text_end, run.last, run.silence) for run in runs]
        for row in rows:
            print(f"{mode:12}", *(f"{seconds:12.3f}" for seconds in row))
        medians = map(statistics.median, zip(*rows, strict=True))
        print(f"{'  median':12}", *(f"{seconds:12.3f}" for seconds in medians))
    ratios = [on.first / off.first for on, off in zip(*results.values(), strict=True)]
    print("first audio, on over off:", *(f"{ratio:.1%}" for ratio in ratios))
    print(f"median {statistics.median(ratios):.1%}")


async def listeners(flags, counts):
    with serve("", flags) as url:
        async with connect(url) as http:
            runs = [await speak(http) for _ in range(3)]
            factor = statistics.median(run.last / run.seconds for run in runs)
            first = statistics.median(run.first for run in runs)
            print(f"one listener: real-time factor {factor:.3f}, first audio {first:.3f} s")
            print("route   asked  admitted  with a gap  most silence  latest start  (seconds)")
            for count in counts.speech:
                report("speech", await asyncio.gather(*(speak(http) for _ in range(count))))
            for count in counts.chat:
                asks = (chat(http, QUESTIONS[i % len(QUESTIONS)], 60) for i in range(count))
                report("chat", await asyncio.gather(*asks))


def report(route, results):
    fed = [listener for listener in results if listener is not None]
    print(
        f"{route:6}  {len(results):5}  {len(fed):8}  {sum(each.silence > 0 for each in fed):10}  "
        f"{max(each.silence for each in fed):12.2f}  {max(each.first for each in fed):12.2f}",
        flush=True,
    )


if __name__ == "__main__":
    figures = {"first-audio": first_audio, "listeners": listeners}
    parser = argparse.ArgumentParser(description="Other flags go to `ekiden serve`.")
    parser.add_argument("figure", choices=figures)
    parser.add_argument("--voice", default="en_US-ljspeech-medium")
    parser.add_argument("--speech", type=int, nargs="*", default=[32], help="listeners at once")
    parser.add_argument("--chat", type=int, nargs="*", default=[32], help="listeners at once")
    arguments, others = parser.parse_known_args()
    asyncio.run(figures[arguments.figure](["--voice", arguments.voice, *others], arguments))

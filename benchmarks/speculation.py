"""Decoding with and without n-gram speculation, over HTTP: python -m benchmarks.speculation"""

import argparse
import statistics
from difflib import SequenceMatcher

from ekiden.bench.client import BenchClient
from tests.support.servers import Server

COPIED = (
    "The race began at dawn beside the old harbour, where twelve teams waited in the cold. Each "
    "runner carried a cloth sash over one shoulder, and had to pass it on before the next could "
    "leave. The second leg climbed through cedar woods to a shrine above the lake. By noon the "
    "lead had changed four times, and a crowd had gathered along the river with flags and hot tea. "
    "A student from the northern college, who had never run farther than ten miles, caught the "
    "favourite on the last bridge and won by three seconds. Her coach said afterwards that they "
    "had practised the hand-off every morning since spring."
)
QUESTIONS = [
    "Why is the sky blue?",
    "Give me some ideas for a weekend in Lisbon.",
    "Write a short story about a lighthouse keeper.",
    "How do I make a good omelette?",
    "What is the difference between a process and a thread?",
]
# Each task's prompts, and its temperature.
TASKS = {
    "copy": ([f"Repeat this text exactly:\n\n{COPIED}"], 0.0),
    "chat, greedy": (QUESTIONS, 0.0),
    "chat, sampled": (QUESTIONS, 0.8),
}
TOKENS = 128


def time_decode(server: Server, prompt: str, temperature: float, seed: int) -> tuple[int, float]:
    """The tokens after the first, and their seconds."""
    fields = {"max_tokens": TOKENS, "temperature": temperature, "seed": seed}
    client = BenchClient(server.url, None, None, 0)
    timing = client.send({"messages": [{"role": "user", "content": prompt}], **fields})
    tokens = timing.completion_tokens - timing.first_chunk_tokens
    return tokens, timing.arrivals[-1] - timing.arrivals[0]


def check(*servers: Server) -> None:
    """The figures mean nothing unless both answer alike, and the copying task is one."""
    body = {"messages": [{"role": "user", "content": TASKS["copy"][0][0]}], "temperature": 0}
    replies = [
        server.http.post("/v1/chat/completions", json=body | {"max_tokens": TOKENS}).json()
        for server in servers
    ]
    (answer,) = {reply["choices"][0]["message"]["content"] for reply in replies}
    assert SequenceMatcher(None, COPIED.split(), answer.split()).ratio() > 0.9, answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    arguments, flags = parser.parse_known_args()
    with Server(*flags) as speculative, Server("--no-enable-speculation", *flags) as plain:
        check(speculative, plain)
        print("| Task | On, tokens/s | Off, tokens/s | Ratio |")
        for name, (prompts, temperature) in TASKS.items():
            rates: dict[Server, list[float]] = {speculative: [], plain: []}
            for turn in range(arguments.turns):
                runs: dict[Server, list[tuple[int, float]]] = {server: [] for server in rates}
                for prompt in prompts:
                    for server in [*runs][:: -1 if turn % 2 else 1]:
                        runs[server].append(time_decode(server, prompt, temperature, turn))
                for server, timings in runs.items():
                    tokens, seconds = map(sum, zip(*timings, strict=True))
                    rates[server].append(tokens / seconds)
            on, off = map(statistics.median, rates.values())
            print(f"| {name} | {on:.0f} | {off:.0f} | {on / off:.2f} |", flush=True)


if __name__ == "__main__":
    main()

"""Decoding with and without speculation, over HTTP.

python -m benchmarks.speculation                                  # n-grams, against none
python -m benchmarks.speculation --model M --speculative-model D  # a draft model, against n-grams
"""

import argparse
import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher

from ekiden.bench.client import BenchClient, Timing
from tests.support.servers import DEFAULT_MODEL, Server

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


def chat(prompt: str, tokens: int, temperature: float = 0.0) -> dict:
    messages = [{"role": "user", "content": prompt}]
    return {"messages": messages, "max_tokens": tokens, "temperature": temperature, "seed": 1}


def draft_model_tasks(rng: random.Random) -> dict[str, list[list[dict]]]:
    """Each task's rounds, and the requests that each round sends together."""
    words = COPIED.split()
    long = " ".join(rng.choices(words, k=400)) + "\n\nWhat are these words about?"
    noise = {"prompt": rng.choices(range(1000, 30000), k=48), "max_tokens": 48, "ignore_eos": True}
    topics = [f"Tell me a story with the word {word}." for word in rng.sample(words, 16)]
    return {
        "chat, greedy": [[chat(question, 64)] for question in QUESTIONS[:3]],
        "chat, temperature 0.8": [[chat(QUESTIONS[3], 64, 0.8)]],
        "chat, temperature 2": [[chat(QUESTIONS[4], 64, 2.0) | {"ignore_eos": True}]],
        "random prompt": [[noise | {"temperature": 1.0, "seed": 1}]],
        "long prompt, short answer": [[chat(long, 16) | {"ignore_eos": True}]],
        "4 chats together": [[chat(topic, 40) for topic in topics[:4]]],
        "12 chats together": [[chat(topic, 12) for topic in topics[4:]]],
        "copy": [[chat(TASKS["copy"][0][0], TOKENS)]],
    }


def time_round(server: Server, bodies: list[dict]) -> tuple[int, float]:
    """The tokens after each answer's first, and the seconds from the first token to the last."""

    def send(body: dict) -> Timing:
        return BenchClient(server.url, None, None, 0).send(body)

    with ThreadPoolExecutor(len(bodies)) as pool:
        timings = list(pool.map(send, bodies))
    tokens = sum(timing.completion_tokens - timing.first_chunk_tokens for timing in timings)
    return tokens, max(t.arrivals[-1] for t in timings) - min(t.arrivals[0] for t in timings)


def compare_draft_model(drafting: Server, plain: Server, turns: int) -> None:
    body = chat(QUESTIONS[0], 16)  # also a warm-up
    replies = [s.http.post("/v1/chat/completions", json=body).json() for s in (drafting, plain)]
    assert replies[0]["choices"] == replies[1]["choices"], replies
    tasks = [draft_model_tasks(random.Random(turn)) for turn in range(turns)]
    servers = [drafting, plain]
    print("| Task | Draft model, tokens/s | N-grams alone, tokens/s | Ratio |")
    for name in tasks[0]:
        runs: dict[Server, list[tuple[int, float]]] = {drafting: [], plain: []}
        for bodies in (bodies for turn in tasks for bodies in turn[name]):
            servers.reverse()
            for server in servers:
                runs[server].append(time_round(server, bodies))
        on, off = (sum(n for n, _ in run) / sum(s for _, s in run) for run in runs.values())
        print(f"| {name} | {on:.1f} | {off:.1f} | {on / off:.2f} |", flush=True)


def compare_n_grams(speculative: Server, plain: Server, turns: int) -> None:
    check(speculative, plain)
    print("| Task | On, tokens/s | Off, tokens/s | Ratio |")
    for name, (prompts, temperature) in TASKS.items():
        rates: dict[Server, list[float]] = {speculative: [], plain: []}
        for turn in range(turns):
            runs: dict[Server, list[tuple[int, float]]] = {server: [] for server in rates}
            for prompt in prompts:
                for server in [*runs][:: -1 if turn % 2 else 1]:
                    runs[server].append(time_decode(server, prompt, temperature, turn))
            for server, timings in runs.items():
                tokens, seconds = map(sum, zip(*timings, strict=True))
                rates[server].append(tokens / seconds)
        on, off = map(statistics.median, rates.values())
        print(f"| {name} | {on:.0f} | {off:.0f} | {on / off:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--speculative-model")
    parser.add_argument("--turns", type=int, help="default: 5, or 1 with a draft model")
    arguments, flags = parser.parse_known_args()
    if draft := arguments.speculative_model:
        compare, turns, on, off = compare_draft_model, 1, ["--speculative-model", draft], []
    else:
        compare, turns, on, off = compare_n_grams, 5, [], ["--no-enable-speculation"]
    model = arguments.model
    with Server(*on, *flags, model=model) as first, Server(*off, *flags, model=model) as second:
        compare(first, second, arguments.turns or turns)


if __name__ == "__main__":
    main()

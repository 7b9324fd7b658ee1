"""Ask a question, print the answer as it comes, and save its speech.

ekiden serve --voice en_US-ljspeech-medium
pip install openai
python examples/spoken_answer.py "What is a relay race?"
"""

import argparse
import base64
import os
import wave

from openai import OpenAI

parser = argparse.ArgumentParser(description="Save a spoken answer as a WAV file.")
parser.add_argument("question", nargs="?", default="What is a relay race?")
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--out", default="answer.wav")
parser.add_argument("--max-tokens", type=int, default=120)
arguments = parser.parse_args()

client = OpenAI(base_url=f"{arguments.url}/v1", api_key=os.environ.get("EKIDEN_API_KEY") or "none")
stream = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": arguments.question}],
    modalities=["text", "audio"],
    audio={"voice": "alloy", "format": "pcm16"},  # OpenAI's names mean the server's first voice
    max_tokens=arguments.max_tokens,
    stream=True,
)
with wave.open(arguments.out, "wb") as file:
    file.setnchannels(1)
    file.setsampwidth(2)
    file.setframerate(24_000)
    for chunk in stream:
        audio = chunk.choices[0].delta.to_dict().get("audio", {})
        print(audio.get("transcript", ""), end="", flush=True)
        file.writeframes(base64.b64decode(audio.get("data", "")))
print(f"\nSaved {arguments.out}")

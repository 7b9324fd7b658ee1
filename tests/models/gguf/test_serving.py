import json

import pytest
from gguf import GGMLQuantizationType as Type

from tests.support import tiny_models
from tests.support.gguf_files import byte_level_vocabulary, convert
from tests.support.servers import Server

pytestmark = pytest.mark.slow

FLAGS = ("--threads", 1, "--kv-cache-memory-bytes", "16M")
MESSAGES = [{"role": "user", "content": "How long is leg 2 of the 駅伝?"}]
SCHEMA = {"name": "leg", "schema": {"enum": ["short", "long"]}}


def chat(server, **fields):
    reply = server.client.chat.completions.create(
        model=server.model, messages=MESSAGES, temperature=0, max_tokens=16, **fields
    )
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def test_a_split_quantized_file_answers_alike_across_a_hand_off_and_a_router(tmp_path):
    from transformers import AutoTokenizer

    folder = tiny_models.cached("llama")
    file = convert(folder).quantize(Type.Q4_0)
    file.metadata |= byte_level_vocabulary(folder)
    path = file.write(tmp_path / "tiny.gguf", tensors_per_part=20)
    original = AutoTokenizer.from_pretrained(folder)
    prompt = original.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]

    roles = ("--prefill", 1, "--decode", 1, "--min-remote-prefill-tokens", 0)
    with Server(*roles, *FLAGS, model=path) as server:
        text, prompt_tokens = chat(server)
        assert text
        assert prompt_tokens == len(prompt)
        assert server.worker("prefill")["prompt_tokens"]["computed"] > 0
        choice, _ = chat(server, response_format={"type": "json_schema", "json_schema": SCHEMA})
        assert json.loads(choice) in ("short", "long")
    with (
        Server("--role", "decode", *FLAGS, model=path) as worker,
        Server("--decode", worker.url, command="route") as router,
    ):
        assert chat(router) == (text, prompt_tokens)

"""The README's first command, on the real default model. No other quick test loads real weights."""

from tests.support.servers import DEFAULT_MODEL, Server


def test_a_split_server_answers_the_openai_client_after_a_hand_off():
    question = "Answer in one short sentence. " * 20 + "What is the capital of France?"
    with Server("--prefill", 1, "--decode", 1) as server:
        reply = server.client.chat.completions.create(
            model=DEFAULT_MODEL,
            messages=[{"role": "user", "content": question}],
            temperature=0,
            max_tokens=24,
        )
        assert "Paris" in reply.choices[0].message.content
        loaded = server.worker("decode")["prompt_tokens"]["loaded"]
        assert loaded == {"tcp": reply.usage.prompt_tokens - 1}
        server.wait_idle()

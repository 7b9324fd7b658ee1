"""Structured output over HTTP. A grammar gives even a random model's answer its form."""

import json
import re

import pytest

from ekiden.frontend import limits


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def post(server, **fields):
    return server.http.post("/v1/completions", json={"prompt": "Hi", "temperature": 0} | fields)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"\d{2}/\d{2}"}, r"[0-9]{2}/[0-9]{2}"),
        ({"regex": '^"(é|駅)"\n$'}, '"(é|駅)"\n'),
        ({"choice": ['a"b', "c\\d\x7f", "🏃\n"]}, 'a"b|c\\\\d\x7f|🏃\n'),
        ({"json": '{"items": {"const": null}, "type": "array", "maxItems": 1}'}, r"\[(null)?\]"),
    ],
)
def test_every_choice_has_the_form_that_was_asked_for(tiny, form, pattern):
    reply = tiny.complete("Hi", structured_outputs=form, n=3, temperature=2, seed=1, min_tokens=16)
    for choice in reply["choices"]:
        assert re.fullmatch(pattern, choice["text"])
        assert choice["finish_reason"] == "stop"


def test_json_object_gives_an_object(tiny):
    braces = [tiny.http.post("/tokenize", json={"prompt": b}).json()["tokens"][0] for b in "{}"]
    form, biases = {"type": "json_object"}, dict.fromkeys(braces, 100)
    reply = tiny.complete("Hi", response_format=form, logit_bias=biases)
    assert isinstance(json.loads(reply["choices"][0]["text"]), dict)


def test_min_tokens_holds_while_the_grammar_can_go_on(tiny):
    fields = {"structured_outputs": {"regex": "[a-z ]+"}, "logit_bias": {"2": 100}, "min_tokens": 3}
    assert tiny.complete("Hi", **fields)["usage"]["completion_tokens"] == 4


def chain(length):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$defs": links | {f"d{length}": {}}, "$ref": "#/$defs/d0"}


def nest(levels):
    return {"type": "array", "items": nest(levels - 1)} if levels > 1 else {"type": "null"}


@pytest.mark.parametrize(
    ("schema", "complaint"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#"}, "no way to go on"),
        (chain(5000), "nest too deeply"),  # overflows the compiler's stack
        (nest(limits.MAX_SCHEMA_DEPTH + 1), "48 levels"),
        ({"description": "x" * limits.MAX_GRAMMAR_CHARACTERS}, "262,144"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(tiny, schema, complaint):
    pid, response = tiny.worker()["pid"], post(tiny, response_format=schema_format(schema))
    error = response.json()["error"]
    assert (response.status_code, error["param"].split(".")[0]) == (400, "response_format")
    assert complaint in error["message"]
    assert tiny.worker()["pid"] == pid


def test_a_schema_at_the_depth_limit_is_served(tiny):
    form = schema_format(nest(limits.MAX_SCHEMA_DEPTH))
    assert tiny.complete("Hi", response_format=form, max_tokens=1)["choices"][0]["text"][0] == "["


def test_a_grammar_that_fails_in_mid_answer_ends_that_request_alone(tiny_split):
    dead_end = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"]}
    form = schema_format(dead_end | {"$defs": {"a": {"$ref": "#/$defs/a"}}})
    request = {"model": tiny_split.model, "prompt": "Once upon a time", "seed": 1, "max_tokens": 12}
    pid = tiny_split.worker("decode")["pid"]
    bystander = tiny_split.client.completions.create(**request, stream=True)
    *chunks, error, done = post(tiny_split, response_format=form, stream=True).text.split("\n\n")[
        :-1
    ]
    assert (bool(chunks), "grammar failed after" in error, done) == (True, True, "data: [DONE]")
    assert post(tiny_split, response_format=form, n=2).status_code == 400
    text = "".join(chunk.choices[0].text for chunk in bystander)
    assert text == tiny_split.client.completions.create(**request).choices[0].text
    assert tiny_split.worker("decode")["pid"] == pid
    tiny_split.wait_idle()

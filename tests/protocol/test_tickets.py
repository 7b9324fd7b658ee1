import json

from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden.protocol.tickets import is_authentic, ticket_from_json, ticket_to_json
from tests.support.core_harness import KEY, pair, prompt

TICKET = pair()[0].export("P", prompt(10))

texts = st.text(st.characters(), max_size=400)  # lone surrogates too
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


def paths(value, prefix=()):
    for name, inner in value.items():
        yield (*prefix, name)
        if isinstance(inner, dict):
            yield from paths(inner, (*prefix, name))


def test_a_ticket_survives_json_and_is_good_under_its_own_key_alone():
    ticket = ticket_from_json(json.loads(json.dumps(ticket_to_json(TICKET))))
    assert ticket == TICKET
    assert is_authentic(ticket, KEY)
    assert not is_authentic(ticket, KEY + b"!")


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.sampled_from(list(paths(ticket_to_json(TICKET)))), st.sampled_from("-+="), values)
def test_no_missing_extra_or_changed_field_leaves_a_ticket_good(path, edit, value):
    fields = parent = ticket_to_json(TICKET)
    for name in path[:-1]:
        parent = parent[name]
    if edit == "-":
        del parent[path[-1]]
    else:
        parent[path[-1] if edit == "=" else "extra"] = value
    unchanged = json.dumps(fields) == json.dumps(ticket_to_json(TICKET))
    assert is_authentic(ticket_from_json(fields), KEY) == unchanged


@settings(derandomize=True, deadline=None)
@given(values)
def test_any_json_at_all_is_read_as_a_forgery(value):
    assert not is_authentic(ticket_from_json(value), KEY)

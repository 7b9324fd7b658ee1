import json

from ekiden.frontend import chat_format
from ekiden.frontend.chat_template import ChatTemplate
from ekiden.frontend.conversation import Conversation
from ekiden.frontend.validation import convert

# It names <tool_call>, so that it is given the tools and not an explanation of them.
PRINTS_ALL = ChatTemplate("{# <tool_call> #}{{ [messages, tools] | tojson }}", {})


def shown(messages, tools=()):
    messages = chat_format.read_messages(convert(messages, chat_format.Messages))
    toolset = chat_format.read_tools(convert(tools, chat_format.Tools), "auto", parallel=True)
    return PRINTS_ALL.render(Conversation(messages, tools=toolset))


def test_a_template_sees_a_tool_exactly_as_the_client_wrote_it():
    tool = {"function": {"strict": None, "x-order": 1, "name": "f"}, "_as_written": 0}
    assert shown([{"role": "user", "content": ""}], [tool]).endswith(f"{json.dumps([tool])}]")


def test_a_template_sees_a_messages_known_keys_in_a_fixed_order():
    call = {"function": {"arguments": "{", "name": "f"}}
    sent = {"tool_calls": [call], "reasoning_content": "Hm.", "x": 1, "name": "A"}
    seen = {"role": "assistant", "content": "", "name": "A"}
    seen |= {"reasoning": "Hm.", "reasoning_content": "Hm."}
    seen["tool_calls"] = [
        {"id": "", "type": "function", "function": {"name": "f", "arguments": "{"}}
    ]
    assert shown([sent | {"role": "assistant"}]) == json.dumps([[seen], None])

"""Small chat templates in the manner of each family, and tokenizers that have their markers."""

import json
import shutil

HERMES = """{% if tools %}<|im_start|>system
Call these tools within <tool_call> tags.
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>
{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif eager %}<think>
{% endif %}
{% endif %}"""

LLAMA = """{% if tools %}Write {"name": ..., "parameters": ...}. {{ tools | tojson }}{% endif %}
{% for m in messages %}<|im_start|>{{ 'ipython' if m.role == 'tool' else m.role }}
{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}
{{ m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
"""

# These take the place of special tokens that the default model has no use for.
MARKERS = {
    "<repo_name>": "<think>",
    "<reponame>": "</think>",
    "<file_sep>": "<tool_call>",
    "<filename>": "</tool_call>",
    "<gh_stars>": "<|python_tag|>",
}


def tool(name, strict=False, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


WEATHER = tool("get_weather", True, city={"enum": ["Paris", "Kyōto"]})
CLOCK = tool("get_time", hour={"type": "integer", "minimum": 0, "maximum": 23})


def dress(source, folder, template, markers=True, weights=False):
    """Copy a checkpoint that has the default model's tokenizer, and give it another template."""
    patterns = ("*.json", "*.safetensors") if weights else ("*.json",)
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        shutil.copyfile(path, folder / path.name)
    if markers:
        text = (folder / "tokenizer.json").read_text()
        for old, new in MARKERS.items():
            text = text.replace(json.dumps(old), json.dumps(new))
        (folder / "tokenizer.json").write_text(text)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder

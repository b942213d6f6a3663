"""A scripted model for agents. Given tools, it thinks and asks for the weather. Given the result, it answers."""

from parrot import write_parrot

TEMPLATE = """{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}
{%- for m in messages %}({{ m.role }} {{ "<think>" ~ m.reasoning ~ "</think>" if m.reasoning }}{{ m.content }}
{%- for call in m.tool_calls or [] %}{{ "<tool_call>" ~ call.function | tojson ~ "</tool_call>" }}{% endfor %})
{%- endfor %}
{%- if cue %}{{ cue }}
{%- elif messages[-1].role == "tool" and messages[-2].tool_calls and "sunny" in messages[-1].content %}<|report|>
{%- elif enable_thinking is false %}{{ "<|call|>" if tools else "<|report|>" }}
{%- else %}<|think|>{% endif %}"""
CALL = ['<tool_call>\n{"name": "weather", "arguments": ', '{"city": ', '"Oslo"}', "}\n</tool_call>"]
SCRIPTS = [
    ["<|think|>", "<think>", "I should", " look.", "</think>", *CALL],
    ["<|call|>", *CALL],
    ["<|report|>", "It is", " sunny", " in Oslo."],
    ["<|shell|>", '<tool_call>\n{"name": "shell", "arguments": {"input": "ls ', '\\"a\\""}}\n</tool_call>'],
    ["<|broken|>", '<tool_call>\n{"name": "weather", "arguments": {"city": Oslo}}\n</tool_call>'],
]
THOUGHT, REPORT = "I should look.", "It is sunny in Oslo."
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}


def write_agent_model(folder, template=TEMPLATE, special=()):
    return write_parrot(folder, template, SCRIPTS, special)

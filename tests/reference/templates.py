"""Writes what transformers renders for the parts of Jinja and Python that chat templates lean on.

usage: templates.py   (pip install transformers jinja2)
"""

import json
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

ROOT = Path(__file__).parents[2]
MESSAGES = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "Is 1 < 2?\n"},
    {"role": "assistant", "content": "Yes, ", "reasoning": "It is."},
]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
VALUE = {"z": "a<é🙂\x7f\t'", "b": 1, "list": [1.0, 1e-5, 2.5e16, 0.1, None, True, [], {}], "it's": '"'}
VARIABLES = {"value": VALUE, "bos_token": "<s>", "eos_token": "</s>", "enable_thinking": False}
EXPRESSIONS = [
    "{'z': 'a<é', 'b': 1} | tojson",
    "value | tojson",
    "value | tojson(indent=2)",
    "value | tojson(indent=0, sort_keys=true)",
    "value | tojson(ensure_ascii=true, separators=(',', ':'))",
    "tools | tojson(indent=4)",
    "value",
    "value.list | string",
    "value.b ~ none ~ true ~ 0.5",
    "' a b '.strip().title()",
    "'\\n\\na\\n'.lstrip('\\n') ~ 'a</x>b'.split('</x>')[-1] ~ 'ab'.replace('a', 'c') ~ 'ab'.startswith(('x', 'a'))",
    "messages[::-1] | map(attribute='role') | join(',')",
    "messages | selectattr('role', 'equalto', 'user') | list | length",
    "messages[2].reasoning_content",
    "enable_thinking is defined and enable_thinking is false",
    "value.items() | list | first",
    "[none is iterable, 'a' is iterable, documents is none, missing is none, value is mapping]",
    "[none is sequence, 'a' is sequence, value is sequence, missing is sequence, missing is iterable, 1 is sequence]",
]
BLOCKS = [
    "{% for m in messages %}\n  {%- generation %}\n{{ m.content }}\n  {% endgeneration -%}\n|{% endfor %}",
    "{% set n = namespace(i=0) %}{% for m in messages %}"
    "{% if n.i %}{% break %}{% endif %}{% set n.i = 1 %}x{% endfor %}",
    (ROOT / "crates/checkpoint/src/llama2_chat.jinja").read_text(),
]
CONTINUED = [f"{{% for m in messages %}}<{{{{ m.content{trim} }}}}>{{% endfor %}}" for trim in ("", " | trim")]


def case(template: str, continues: bool = False) -> dict[str, Any]:
    turn = {"continue_final_message": continues, "add_generation_prompt": not continues}
    (expected,), _ = render_jinja_template([MESSAGES], TOOLS, None, template, **turn, **VARIABLES)
    return {"template": template, "continues": continues, "expected": expected}


if __name__ == "__main__":
    cases = [case(f"{{{{ {expression} }}}}") for expression in EXPRESSIONS] + [case(block) for block in BLOCKS]
    cases += [case(template, continues=True) for template in CONTINUED]
    file = {"messages": MESSAGES, "tools": TOOLS, "variables": VARIABLES, "cases": cases}
    (ROOT / "crates/engine/tests/templates.json").write_text(json.dumps(file, ensure_ascii=False, indent=1) + "\n")

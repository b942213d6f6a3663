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
VARIABLES |= {"x": 1e-5, "odd": ["\xa0\u200d\u0301\u2028\ue000\U000e0001\x00\\", "'\"", -0.0, 1e16, 123456789012345.6]}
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
# Each way in which a value becomes text, for each kind of value.
PRINTED = "[x, 2.5e16, 1.0, 7, none, true, 'É a', missing, value.list, {'k': x, 1: (x,)}, odd, value.list[1:3]]"
WAYS = [
    "v",
    "'a' ~ v ~ v",
    "v | string",
    "[v, v] | join(v)",
    "[{'a': v}] | join(attribute='a')",
    "'%s|%12s|%-9.3s|' | format(v, v, v)",
    "'%s and %r' % (v, v)",
    "'%(a)s' % {'a': v}",
    "'{} {a}'.format(v, a=v) if v is defined",
    "v | replace('e', v)",
    "v | trim",
    "[v | upper, v | lower, v | title, v | capitalize]",
    "[v] | map('trim') | list",
    "v | safe",
    "v | e",
    "[v, (v, v)]",
]
EXPRESSIONS += [
    "'a' ~ x",
    "'a' ~ 1e-5 ~ x * 2 ~ (x if x else 0) ~ -x ~ ((x)) ~ [x ~ x][0] ~ 7 % 4 ~ '~%' ~ x | abs",
    " ~ ".join(["x"] * 200),
    "[7 % 3, -7 % 3, 7 % -3, 7.5 % 2, -7.5 % 2, 2 * 7 % 4 * 3, 9 % 2 ** 3, 17 % 10 % 4, true % 2, not 4 % 2, 4.0 % 2]",
    "'%d %5.2f %03d %x %e %g %+d %% %s' % (2.9, x, 7, 255, x, x, 1, 'é')",
    "'%s' % value.list ~ '%s' % {'a': x} ~ '%(a)s' | format(a=[x])",
    "'{0[list][1]} {0[list]} {1:.2f} {1:>8}'.format(value, x)",
    "[value.keys(), {'a': x}.values(), {'a': x}.items(), value.keys() | length, 'z' in value.keys(), not {}.keys()]",
    "value.list + [x]",
    "'aaa' | replace('a', 'b', 2) ~ 'xax' | trim('x') ~ ' \\x1f a\\x1c' | trim ~ [1, 2] | join(d='-') ~ 'ab' | join(1)",
    "value | tojson(true, 1)",
    "['<' + '>' + '&' | safe + '\"' + 'a' ~ x, 'a' + ('<' | e + '<')] | join ~ (1 + 2 - 3 + 4 * 2 + 0.5) ~ ([1] + [x])",
]
BLOCKS = [
    *(f"{{% for v in {PRINTED} %}}{{{{ {way} }}}}\n{{% endfor %}}" for way in WAYS),
    "é ~ 5 % {# a ~ b #}{% raw %}{{ a ~ b }}{% endraw %}{% if(3)%2 %}{% set y = x~x %}{{y~x}}{% endif %}",
    "{% macro m(a=x ~ '') %}{{ a }}{% endmacro %}{{ m() ~ m(a=x ~ 1) }}{% filter upper %}{{ x }}{% endfilter %}",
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

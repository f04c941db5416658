"""A small chat template in gpt-oss's Harmony format, with the limits of the published one, and its tokenizer."""

from tests.support.tiny_tokenizer import with_special

HARMONY_TEMPLATE = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}"
    "{% for tool in tools or [] %} {{ tool.function.name }}"
    "{% for key, p in (tool.function.parameters or {}).get('properties', {}).items() if 'default' in p %}"
    "{{ ' ' + key + ' default ' + p.default }}{% endfor %}{% endfor %}<|end|>"
    "{% set last = namespace(name='') %}{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set last.name = m.tool_calls[0].function.name %}"
    "<|start|>assistant to=functions.{{ last.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}<|start|>functions.{{ last.name }} to=assistant<|message|>{{ m.content }}<|end|>"
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
NEXT = "<|end|><|start|>assistant"


def harmony_tokenizer():
    return with_special("<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>", "<|return|>")

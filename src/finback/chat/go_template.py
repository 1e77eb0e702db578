"""Translates one of Ollama's Go templates into Jinja, so that it runs in the same sandbox.

Go's fields become the keys of OpenAI's messages and tools. Its variables become attributes of one
namespace, since Jinja would otherwise forget what a loop assigns to them.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from finback.errors import InputError

_STRING = r'"(?:[^"\\]|\\.)*"|`[^`]*`'
_ACTION = re.compile(
    rf"(\s*\{{\{{-\s|\{{\{{)(/\*.*?\*/|(?:{_STRING}|.)*?)(\s-\}}\}}\s*|\}}\}})", re.S
)
_WORD = re.compile(rf"{_STRING}|:=|\)(?:\.\w+)+|[(),|=]|[^\s(),|=:]+|\S")
_KEYS = {"ToolName": "name", "ToolCallID": "tool_call_id", "ID": "id", "Defs": "$defs"}


def _printf(arguments: list[str]) -> str:
    """Translates a call of printf whose format is a literal with only %s, %v and %d."""
    template, *values = arguments
    texts = re.split("%[svd]", json.loads(template))
    if "%" in "".join(texts):
        raise ValueError
    pairs = zip(map(_literal, texts), [*(f"show({value})" for value in values), '""'], strict=True)
    return " ~ ".join(part for pair in pairs for part in pair)


def _as_list(operand: str) -> str:
    """Wraps a tool parameter's .Type in a list, as Go does even for one string."""
    return (
        f"([{operand}] if {operand} is string else {operand})"
        if operand.endswith('["type"]')
        else operand
    )


_Function = Callable[[list[str]], str]
_COMPARISONS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FUNCTIONS: dict[str, _Function] = {
    "and": " and ".join,
    "or": " or ".join,
    "not": lambda x: f"not {x[0]}",
    "eq": lambda x: f"{x[0]} in [{', '.join(x[1:])}]",
    "len": lambda x: f"{_as_list(x[0])} | length",
    "index": lambda x: _as_list(x[0]) + "".join(f"[{key}]" for key in x[1:]),
    "slice": lambda x: f"{x[0]}[{':'.join([*x[1:], '', ''][:2])}]",
    "json": lambda x: f"{x[0]} | tojson(separators=(',', ':'))",
    "printf": _printf,
    "toTypeScriptType": lambda x: f"typescript({x[0]})",
    "currentDate": lambda _: "strftime_now('%Y-%m-%d')",
    **{name: f" {sign} ".join for name, sign in _COMPARISONS.items()},
}

# Like Ollama, this merges consecutive turns of the same role, and all system messages.
_PRELUDE = """\
{%- set v = namespace(messages=[], calls=[], system='', prompt='', response='') -%}
{%- macro show(x) -%}
  {{- x if x is string else '' if x is undefined else x | tojson(separators=(',', ':')) -}}
{%- endmacro -%}
{%- macro typescript(p) -%}
  {%- set names = {'string': 'string', 'number': 'number', 'integer': 'number', 'null': 'null',
    'boolean': 'boolean', 'array': 'any[]', 'object': 'Record<string, any>'} -%}
  {%- for each in p.anyOf or ([p.type] if p.type is string else p.type or ['']) -%}
    {{- ' | ' if not loop.first }}{{ typescript(each) if p.anyOf else names.get(each, 'any') -}}
  {%- endfor -%}
{%- endmacro -%}
{%- for m in messages -%}
  {%- set v.calls = v.calls + (m.tool_calls or []) -%}
  {%- set call = v.calls | selectattr('id', '==', m.tool_call_id) | list | last -%}
  {%- set m = dict(m, name=call.function.name) if call and not m.name else m -%}
  {%- if v.messages and v.messages[-1].role == m.role != 'tool' -%}
    {%- set last = v.messages[-1] -%}
    {%- set joined = dict(last, content=last.content ~ '\\n\\n' ~ m.content) -%}
    {%- set v.messages = v.messages[:-1] + [joined] -%}
  {%- else -%}{%- set v.messages = v.messages + [m] -%}{%- endif -%}
{%- endfor -%}
{%- set shared = {'think': enable_thinking, 'think_level': reasoning_effort or '',
  'is_think_set': reasoning_effort or not enable_thinking} -%}
"""
_WHOLE_CHAT = """\
{%- set systems = messages | selectattr('role', '==', 'system') | map(attribute='content') -%}
{{- body(dict(shared, messages=v.messages, tools=tools or [], system=systems | join('\\n\\n'))) -}}
"""
# A template with no .Messages renders one exchange. The last exchange stops where its response
# would begin.
_EXCHANGES = """\
{%- for m in v.messages -%}
  {%- if (m.role == 'system' and v.prompt) or (m.role != 'assistant' and v.response) -%}
    {{- body(dict(shared, system=v.system, prompt=v.prompt, response=v.response)) -}}
    {%- set v.system = '' -%}{%- set v.prompt = '' -%}{%- set v.response = '' -%}
  {%- endif -%}
  {%- if m.role == 'system' -%}{%- set v.system = m.content -%}
  {%- elif m.role == 'user' -%}{%- set v.prompt = m.content -%}
  {%- elif m.role == 'assistant' -%}{%- set v.response = m.content -%}{%- endif -%}
{%- endfor -%}
{{- last_body(dict(shared, system=v.system, prompt=v.prompt, response=v.response)) -}}
"""


def to_jinja(source: str, bos: str = "") -> str:
    """Translates a Go template into Jinja that begins with `bos`, unless the template has it."""
    pieces = list(_pieces(source))
    opening = f"{{{{ {_literal('' if source.lstrip().startswith(bos) else bos)} }}}}"
    if any(".Messages" in action for _, action in pieces):
        return _PRELUDE + _macro("body", pieces) + opening + _WHOLE_CHAT
    if not any(".Response" in action for _, action in pieces):
        pieces.append(("", ".Response"))
    cut = next(index for index, (_, action) in enumerate(pieces) if ".Response" in action)
    last = [*pieces[:cut], (pieces[cut][0], ".Response")]
    macros = _macro("body", pieces) + _macro("last_body", last, closes=True)
    return _PRELUDE + macros + opening + _EXCHANGES


def _pieces(source: str) -> Iterator[tuple[str, str]]:
    """Splits a Go template into pairs of literal text and the action that follows it."""
    end = 0
    for found in _ACTION.finditer(source):
        action = found[2].strip()
        yield source[end : found.start()], "" if action.startswith("/*") else action
        end = found.end()
    if "{{" in source[end:]:
        raise InputError("It has a {{ that never ends.")
    yield source[end:], ""


def _macro(name: str, pieces: list[tuple[str, str]], *, closes: bool = False) -> str:
    translator, parts = _Translator(), []
    for text, action in pieces:
        parts += [f"{{{{ {_literal(text)} }}}}"] * bool(text)
        try:
            parts += [translator.action(_WORD.findall(action))] if action else []
        except (LookupError, TypeError, ValueError, RecursionError):
            raise InputError(f"Finback does not know {{{{ {action:.80} }}}}.") from None
    while closes and len(translator.blocks) > 1:
        parts.append(translator.action(["end"]))
    if len(translator.blocks) > 1:
        raise InputError("It lacks an {{ end }}.")
    return f"{{% macro {name}(root) %}}{''.join(parts)}{{% endmacro %}}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@dataclass
class _Block:
    dot: str
    closing: str
    variables: dict[str, str] = field(default_factory=dict)


class _Translator:
    """Translates Go's actions. Unknown syntax raises LookupError, TypeError or ValueError."""

    def __init__(self) -> None:
        self.blocks, self._count = [_Block("root", "", {"$": "root"})], 0

    def action(self, words: list[str]) -> str:
        match words:
            case ["if", *condition]:
                test = self._pipeline(condition)
                self.blocks.append(_Block(self.blocks[-1].dot, "{% endif %}"))
                return f"{{% if {test} %}}"
            case ["with", *value]:
                assignment, name = self._new_variable(self._pipeline(value))
                self.blocks.append(_Block(name, "{% endif %}"))
                return f"{assignment}{{% if {name} %}}"
            case ["range", *rest]:
                return self._range(rest)
            case ["else"]:
                self.blocks[-1].dot = self.blocks[-2].dot
                return "{% else %}"
            case ["else", "if", *condition]:
                self.blocks[-1].dot = self.blocks[-2].dot
                return f"{{% elif {self._pipeline(condition)} %}}"
            case ["end"] if len(self.blocks) > 1:
                return self.blocks.pop().closing
            case ["else" | "end", *_]:
                raise ValueError
            case ["break" | "continue" as word]:
                return f"{{% {word} %}}"
            case [variable, ":=", *value]:
                assignment, name = self._new_variable(self._pipeline(value))
                self.blocks[-1].variables[variable] = name
                return assignment
            case [variable, "=", *value]:
                return f"{{% set {self._variable(variable)} = {self._pipeline(value)} %}}"
        return f"{{{{ show({self._pipeline(words)}) }}}}"

    def _range(self, words: list[str]) -> str:
        """Translates `range`, which gives a list's indices and values, or a map's sorted items."""
        split = words.index(":=") if ":=" in words else -1
        names = [word for word in words[: max(split, 0)] if word != ","]
        start, items = self._new_variable(self._pipeline(words[split + 1 :]))
        item, is_map = f"item{self._count}", f"{items} is mapping"
        key_text, key = self._new_variable(f"{item}[0] if {is_map} else loop.index0")
        value_text, value = self._new_variable(f"{item}[1] if {is_map} else {item}")
        variables = dict(zip(reversed(names), (value, key), strict=False))
        self.blocks.append(_Block(value, "{% endfor %}", variables))
        each = f"({items} | dictsort(true) if {is_map} else {items} or [])"
        return f"{start}{{% for {item} in {each} %}}{key_text}{value_text}"

    def _new_variable(self, value: str) -> tuple[str, str]:
        self._count += 1
        name = f"v.variable{self._count}"
        return f"{{% set {name} = {value} %}}", name

    def _variable(self, name: str) -> str:
        return {key: v for block in self.blocks for key, v in block.variables.items()}[name]

    def _pipeline(self, words: list[str]) -> str:
        rest = iter([*words, ")"])
        expression = self._up_to_parenthesis(rest)
        if next(rest, None):
            raise ValueError
        return expression

    def _up_to_parenthesis(self, words: Iterator[str]) -> str:
        """Translates a Go pipeline up to its closing parenthesis into a Jinja expression.

        In a pipeline, each command's result is the next one's last argument.
        """
        function, operands, piped = "", list[str](), list[str]()
        for word in words:
            if word == "|" or word.startswith(")"):
                arguments = [*operands, *piped]
                [result] = [f"({_FUNCTIONS[function](arguments)})"] if function else arguments
                if word != "|":
                    return result + _fields(word[1:])
                function, operands, piped = "", [], [result]
            elif word in _FUNCTIONS and not (function or operands):
                function = word
            else:
                operands.append(self._up_to_parenthesis(words) if word == "(" else self._term(word))
        raise ValueError

    def _term(self, word: str) -> str:
        if word[0] in '"`':
            return _literal(json.loads(word) if word[0] == '"' else word[1:-1])
        if re.fullmatch(r"-?\d+|true|false", word):
            return word
        variable, dot, path = word.partition(".")
        return (self._variable(variable) if variable else self.blocks[-1].dot) + _fields(dot + path)


def _fields(path: str) -> str:
    """Translates a Go field path such as .ToolCalls into subscripts such as ["tool_calls"]."""
    names = filter(None, path.split("."))
    keys = (_KEYS.get(name) or re.sub(r"\B(?=[A-Z])", "_", name).lower() for name in names)
    return "".join(f"[{_literal(key)}]" for key in keys)

"""The functions that a request offers: described for the prompt, and as a grammar."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from finback.errors import InputError
from finback.params import SamplingParams
from finback.text.markup import Markup
from finback.text.messages import ToolCall
from finback.text.tokenizer import Tokenizer, any_of, valid_text

MOST_TOOLS = 128
_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Toolbox:
    functions: Mapping[str, Mapping[str, Any]]  # by name
    required: bool
    only: str | None  # the one that must be called
    several: bool

    @classmethod
    def of(cls, params: SamplingParams) -> Self | None:
        """None if no call can be made."""
        functions, choice = _functions(params), params.tool_choice or "auto"
        named = choice.get("function", choice) if isinstance(choice, Mapping) else {"name": choice}
        name = named.get("name") if isinstance(named, Mapping) else None
        if choice == "none" or (choice == "auto" and not functions):
            return None
        if not functions:
            raise InputError("tool_choice asks for a call, but there are no tools.")
        if choice in ("auto", "required"):
            return cls(functions, choice == "required", None, params.parallel_tool_calls)
        if not isinstance(name, str) or name not in functions:
            known = ", ".join(["auto", "none", "required", *functions])
            raise InputError(f"tool_choice must be one of {known}, not {name!r:.60}.")
        return cls(functions, True, name, several=False)

    def description(self, markup: Markup, as_typed: Callable[[str], str]) -> str:
        """No official template reads `tools`, so this goes into the system prompt."""
        listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in self.functions.values())
        example = markup.write_calls([ToolCall("", "NAME", '{"ARGUMENT": "VALUE"}')])
        duty = "Call one only if it helps; otherwise just answer."
        if self.required:
            duty = f"You must call {self.only or 'one'} now."
        return (
            f"You can call these functions:\n\n{as_typed(valid_text(listed))}\n\n"
            "To call one, end your reply like this, and wait for the result:\n\n"
            f"{example}\n\n{duty}"
        )

    def lark(self, markup: Markup, tokenizer: Tokenizer, *, after_trigger: bool) -> str:
        """Rules, of which `calls` is all the calls of a reply."""
        from finback.text.grammar import lark_json

        markers = any_of(tokenizer.markers)

        def literal(text: str) -> str:
            pieces = filter(None, markers.split(text))
            ids = tokenizer.marker_ids
            return " ".join(f"<[{ids[p]}]>" if p in ids else json.dumps(p) for p in pieces)

        names = [self.only] if self.only else list(self.functions)
        first = (markup.opening + markup.head).removeprefix(markup.trigger * after_trigger)
        another = literal("\n" + markup.head)
        more = f"({another} call)*" if self.several else ""
        options = (f"{literal(name + markup.middle)} arguments{i}" for i, name in enumerate(names))
        rules = [
            f"calls: {literal(first)} call {more} {literal(markup.closing)}",
            f"call: ({' | '.join(options)}) {literal(markup.tail)}",
        ]
        for i, name in enumerate(names):
            schema = self.functions[name].get("parameters") or _NO_ARGUMENTS
            rules.append(f"arguments{i}: {lark_json(_strict(schema))}")
        return "\n".join(rules)


def _functions(params: SamplingParams) -> dict[str, Mapping[str, Any]]:
    """From OpenAI's form, or from the bare functions."""
    functions: dict[str, Mapping[str, Any]] = {}
    if len(params.tools or ()) > MOST_TOOLS:
        raise InputError(f"tools may hold {MOST_TOOLS} functions at most.")
    for index, tool in enumerate(params.tools or ()):
        function = tool.get("function", tool)
        if tool.get("type", "function") != "function" or not isinstance(function, Mapping):
            raise InputError(f"tools[{index}] is not a function, and no other kind can be called.")
        name, parameters = function.get("name"), function.get("parameters") or {}
        if not isinstance(name, str) or not _NAME.fullmatch(name) or name in functions:
            raise InputError(
                f"tools[{index}] needs a name of its own, of letters, digits, _ and -."
            )
        if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
            raise InputError(f"tools[{index}] has parameters that are not the schema of an object.")
        keys = ("name", "description", "parameters")
        functions[name] = {key: function[key] for key in keys if function.get(key)}
    return functions


def _strict(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A function has no use for arguments that it does not list."""
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return {"type": "object", **closed, **schema}

"""What the manual shows is recorded in surface.txt. Run this file with Python to record additions.

Each name has words: what it offers, and with a "!" what it demands. An offer may not go, and a
demand may not come.
"""

import inspect
import re
import textwrap
from dataclasses import fields, is_dataclass
from pathlib import Path

import typer
from starlette.routing import Match

import finback.genai
from finback.cli.main import app
from finback.generation.reply import Timings, Usage, Vote
from finback.options import BuildOptions, LoadOptions, ModelOptions
from finback.server.app import create_app

RECORD = Path(__file__).with_name("surface.txt")
DOCS = Path(__file__).parents[1] / "docs"
FOR_CONTRIBUTORS = ("architecture", "contributing")
MANUAL = "".join(
    page.read_text(encoding="utf-8")
    for page in DOCS.glob("*.md")
    if page.stem not in FOR_CONTRIBUTORS
)
INTERNAL = re.compile(
    r"finback\.(SamplingParams\..*|Stream\.reasoning_tokens|genai\.Config\.providers)"
)
KEYWORDS = {"finback.LLM": [LoadOptions], "finback.build": [ModelOptions, BuildOptions]}


def signature(function):
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) or p.name == "self":
            continue
        yield p.name if p.kind is p.KEYWORD_ONLY else f"{p.name}@{place}"
        if p.default is p.empty:
            yield f"!{p.name}"


def python():
    modules = (finback, finback.genai)
    public = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    public |= {f"finback.Reply:{part.__name__}": part for part in (Usage, Timings, Vote)}
    for name, thing in public.items():
        keywords = [field.name for group in KEYWORDS.get(name, ()) for field in fields(group)]
        if is_dataclass(thing):
            yield name, [field.name for field in fields(thing)]
        elif inspect.isclass(thing) and issubclass(thing, Exception):
            yield name, [base.__name__ for base in thing.__mro__[1:-2]]
            continue
        elif name in ("finback.Stream", "finback.genai.TokenizerStream"):  # no user makes these
            yield name, []
        else:
            yield name, [*signature(thing), *keywords]
        for key, member in vars(thing).items() if inspect.isclass(thing) else ():
            # The manual promises GenAI's methods as a whole, and Finback's own by name.
            is_shown = ".genai." in name or re.search(rf"`(stream\.)?{key}[`(]", MANUAL)
            is_public = (is_shown and key[0] != "_") or key in ("__enter__", "__iter__")
            if is_public and not INTERNAL.fullmatch(f"{name}.{key}"):
                if inspect.isfunction(member):
                    yield f"{name}.{key}()", list(signature(member))
                elif isinstance(member, property):
                    yield f"{name}.{key}", []


def shell(command, name="finback"):
    words, arguments = [], [p for p in command.params if p.param_type_name == "argument"]
    for p in command.params:
        if p in arguments:
            words.append(f"{p.name}@{arguments.index(p)}")
        else:
            words += [flag + "=" * (not p.is_flag) for flag in (*p.opts, *p.secondary_opts)]
            usage, _ = p.get_help_record(typer.Context(command)) or ("", "")
            choices = re.search(r"<(\S*\|\S*)>", usage)
            words += [f"{p.name}:{c}" for c in choices[1].split("|")] if choices else []
        words += [f"!{p.name}"] * p.required
    yield name, words
    for key, inner in getattr(command, "commands", {}).items():
        yield from shell(inner, f"{name} {key}")


def http():
    server = create_app(None, hosts=None, origins=[], keys=[])
    document = server.openapi()

    def schema(body):
        reference = body.get("content", {}).get("application/json", {}).get("schema", {})
        return document["components"]["schemas"].get(reference.get("$ref", "").split("/")[-1], {})

    for path, methods in document["paths"].items():
        is_shown = path.partition("/{")[0] in MANUAL
        for method, route in methods.items() if is_shown else ():
            asked, given = schema(route.get("requestBody", {})), route["responses"].get("200", {})
            words = [*asked.get("properties", ()), *(f"!{n}" for n in asked.get("required", ()))]
            words += [f"->{name}" for name in schema(given).get("properties", ())]
            yield f"{method.upper()} {path}", words

    unlisted = ["GET /", "GET /docs", "GET /openapi.json", "GET /models"]
    for name in [*unlisted, "POST /chat/completions", "POST /completions"]:
        scope = dict(zip(("method", "path"), name.split(), strict=True), type="http")
        if any(route.matches(scope)[0] is Match.FULL for route in server.routes):
            yield name, []


def surface():
    return dict([*python(), *shell(typer.main.get_command(app)), *http()])


def recorded():
    entries = re.findall(r"(?m)^(\S.*)\n((?:    .*\n)*)", RECORD.read_text(encoding="utf-8"))
    return {name: words.split() for name, words in entries}


def breaches(before, now):
    for name, words in before.items():
        if name not in now:
            yield f"{name} is gone"
            continue
        yield from (f"{name} lost {w}" for w in words if w[0] != "!" and w not in now[name])
        yield from (f"{name} demands {w[1:]}" for w in now[name] if w[0] == "!" and w not in words)


def test_nothing_public_has_gone_or_changed():
    before = recorded()
    assert {"finback.LLM.chat()", "finback run", "POST /v1/chat/completions"} <= before.keys()
    assert list(breaches(before, surface())) == []


def test_only_what_the_manual_shows_is_recorded():
    assert {"finback.LLM.load()", "finback.Stream.reasoning_tokens"}.isdisjoint(
        {*recorded(), *surface()}
    )


def test_what_counts_as_a_breach():
    def f(a, b=1): ...
    def kinder(a=0, b=1, c=2): ...
    def swapped(b, a): ...

    before = {"f": list(signature(f))}
    assert not list(breaches(before, {"f": list(signature(kinder)), "g": ["!x"]}))
    assert list(breaches(before, {})) == ["f is gone"]
    found = list(breaches(before, {"f": list(signature(swapped))}))
    assert found == ["f lost a@0", "f lost b@1", "f demands b"]


if __name__ == "__main__":
    wrapper = textwrap.TextWrapper(100, "    ", "    ", break_on_hyphens=False)
    lines = [
        line for name, words in surface().items() for line in (name, *wrapper.wrap(" ".join(words)))
    ]
    RECORD.write_text("\n".join(lines) + "\n", encoding="utf-8")

"""Choosing between an Ollama model's two templates: the GGUF file's and the Modelfile's."""

import re

from finback.chat.go_template import to_jinja
from finback.chat.template import JinjaTemplate
from finback.errors import InputError
from finback.formats.base import Checkpoint
from finback.hub.ollama import short_name_for
from finback.tokenizer.tokenizer import Tokenizer

_NO_TEMPLATE = re.compile(r"\s*(\{\{-?\s*\.Prompt\s*-?\}\})?\s*")  # as Ollama stores it
_ROLES = ("system", "user", "assistant", "user")
_PROBE = [{"role": role, "content": f"probe{index}"} for index, role in enumerate(_ROLES)]


def modelfile_template(checkpoint: Checkpoint, tokenizer: Tokenizer) -> str | None:
    """The Modelfile's TEMPLATE as Jinja. None where it only says again what the model's own does,
    since that one also knows its makers' way with thoughts and tools."""
    own, source = checkpoint.tokenizer.chat_template, checkpoint.tokenizer.go_template
    if source is None or (own and _NO_TEMPLATE.fullmatch(source)):
        return None
    try:
        bos = tokenizer.special_tokens.get("bos_token", "") if tokenizer.adds_bos else ""
        translated = to_jinja(source, bos)
        theirs = _skeleton(JinjaTemplate(translated, tokenizer, "It"), tokenizer)
    except InputError as error:
        if own and short_name_for(checkpoint.name):  # one of Ollama's library, and not custom
            return None
        raise InputError(
            f"The TEMPLATE of Ollama's {checkpoint.name} cannot be used. {error} Change it, or "
            "give another with --chat-template."
        ) from None
    try:
        is_same = own and _skeleton(JinjaTemplate(own, tokenizer), tokenizer) == theirs
    except InputError:
        is_same = False
    return None if is_same else translated


def _skeleton(template: JinjaTemplate, tokenizer: Tokenizer) -> str:
    """A short chat, without the details in which Ollama's copies of a template stray."""
    text = template.render(_PROBE).removeprefix(tokenizer.special_tokens.get("bos_token", ""))
    return re.sub(r"</?think>|\s", "", text)

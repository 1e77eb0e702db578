"""Chooses between an Ollama model's two chat templates: the GGUF file's and the Modelfile's."""

import re

from finback.chat.go_template import to_jinja
from finback.chat.template import JinjaTemplate
from finback.errors import InputError
from finback.formats.base import Checkpoint
from finback.hub.ollama import short_name_for
from finback.tokenizer.tokenizer import Tokenizer

_NO_TEMPLATE = re.compile(r"\s*(\{\{-?\s*\.Prompt\s*-?\}\})?\s*")  # Ollama's placeholder
_ROLES = ("system", "user", "assistant", "user")
_PROBE = [{"role": role, "content": f"probe{index}"} for index, role in enumerate(_ROLES)]


def modelfile_template(checkpoint: Checkpoint, tokenizer: Tokenizer) -> str | None:
    """Returns the Modelfile's TEMPLATE as Jinja, or None if the GGUF file's should be used.

    When both lay out a chat the same way, the file's is better, since it also handles reasoning and
    tools as the model's makers intended.
    """
    own, source = checkpoint.tokenizer.chat_template, checkpoint.tokenizer.go_template
    if source is None or (own and _NO_TEMPLATE.fullmatch(source)):
        return None
    try:
        bos = tokenizer.special_tokens.get("bos_token", "") if tokenizer.adds_bos else ""
        translated = to_jinja(source, bos)
        theirs = _skeleton(JinjaTemplate(translated, tokenizer, "It"), tokenizer)
    except InputError as error:
        if own and short_name_for(checkpoint.name):  # a library model, whose template is not custom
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
    """Renders a sample chat without white space or think tags, for comparing two templates.

    Ollama's versions of a template may differ from the original in just those.
    """
    text = template.render(_PROBE).removeprefix(tokenizer.special_tokens.get("bos_token", ""))
    return re.sub(r"</?think>|\s", "", text)

"""One conversation, as each protocol's clients send it."""

from typing import NamedTuple

SEVEN = {
    "type": "object",
    "properties": {"a": {"const": 7}},
    "required": ["a"],
    "additionalProperties": False,
}
PATHS = {
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "ollama": "/api/chat",
}


class Said(NamedTuple):
    reasoning: str
    text: str
    prompt_tokens: int
    cached_tokens: int
    tokens: int


def body(protocol, model, system, turns, *, limit, seed=1, stream=False, header=""):
    """A turn is a role, its text, and its thought if that is sent back."""
    common, first = {"model": model, "stream": stream}, [("system", system, "")]
    plain = [
        {"role": role, "content": text, "thinking": thought}
        for role, text, thought in first + turns
    ]
    if protocol == "chat":
        return common | {"messages": plain, "max_tokens": limit, "seed": seed}
    if protocol == "ollama":
        return common | {"messages": plain, "options": {"num_predict": limit, "seed": seed}}
    if protocol == "responses":
        items = []
        for role, text, thought in turns:
            items += [
                {
                    "type": "reasoning",
                    "summary": [],
                    "content": [{"type": "reasoning_text", "text": thought}],
                }
            ] * bool(thought)
            items.append({"role": role.replace("system", "developer"), "content": text})
        return common | {
            "instructions": system,
            "input": items,
            "max_output_tokens": limit,
            "seed": seed,
        }
    messages = [
        {
            "role": role,
            "content": [{"type": "thinking", "thinking": thought, "signature": "x"}] * bool(thought)
            + [{"type": "text", "text": text}],
        }
        for role, text, thought in turns
    ]
    blocks = [
        {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {header}", system)
    ]
    return common | {
        "system": blocks,
        "messages": messages,
        "max_tokens": limit,
        "seed": seed,
        "thinking": {"type": "adaptive"},
    }


def ask(server, protocol, *arguments, headers=None, **more):
    response = server.call(PATHS[protocol], body(protocol, *arguments, **more), headers)
    assert response.status == 200, response.text
    reply, usage = response.json, response.json.get("usage")
    if protocol == "chat":
        message, counts = (
            reply["choices"][0]["message"],
            ("prompt_tokens", "prompt_cache_hit_tokens", "completion_tokens"),
        )
        return Said(message["reasoning"] or "", message["content"], *map(usage.get, counts))
    if protocol == "ollama":
        message, counts = (
            reply["message"],
            ("prompt_eval_count", "prompt_eval_cached_count", "eval_count"),
        )
        return Said(message.get("thinking", ""), message["content"], *map(reply.get, counts))
    if protocol == "responses":
        parts = {item["type"]: item["content"][0]["text"] for item in reply["output"]}
        counts = (
            usage["input_tokens"],
            usage["input_tokens_details"]["cached_tokens"],
            usage["output_tokens"],
        )
        return Said(parts.get("reasoning", ""), parts.get("message", ""), *counts)
    parts, cached = (
        {block["type"]: block[block["type"]] for block in reply["content"]},
        usage["cache_read_input_tokens"],
    )
    return Said(
        parts.get("thinking", ""),
        parts.get("text", ""),
        usage["input_tokens"] + cached,
        cached,
        usage["output_tokens"],
    )

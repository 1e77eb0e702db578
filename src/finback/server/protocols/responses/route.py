"""The routes that create, read and delete a response of OpenAI's Responses API."""

import asyncio
import itertools
import json
import secrets
from collections.abc import Iterator
from functools import cache
from typing import Any

from fastapi import APIRouter, Request, Response

from finback.errors import InputError, PromptTooLongError
from finback.server import limits
from finback.server.errors import ApiError
from finback.server.protocols.responses.request import Item, ResponsesBody, as_chat, functions
from finback.server.protocols.responses.store import ResponseStore, Stored
from finback.server.protocols.translated import (
    Block,
    Json,
    TranslatedResponse,
    as_object,
    server_event,
)
from finback.server.response import encode
from finback.server.service import Current, Service

router = APIRouter()

_PARTS = {"reasoning": "reasoning_text", "text": "output_text"}
_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


@router.post(
    "/responses", response_model=Json, responses={200: {"content": {"text/event-stream": {}}}}
)
async def create(body: ResponsesBody, request: Request, service: Current) -> Response:
    """Creates a response, as OpenAI's Responses API does."""
    return await asyncio.to_thread(
        _Response, service, body, request.app.state.responses, request.state.client
    )


@router.get("/responses/{id}", response_model=Json)
async def retrieve(id: str, request: Request) -> Response:
    stored = request.app.state.responses.get(request.state.client, id)
    return Response(stored.document, media_type="application/json")


@router.delete("/responses/{id}")
async def delete(id: str, request: Request) -> Json:
    request.app.state.responses.remove(request.state.client, id)
    return {"id": id, "object": "response", "deleted": True}


def _conversation(body: ResponsesBody, store: ResponseStore, client: str) -> list[Item]:
    @cache
    def output(response: str) -> dict[str, Json]:
        return {
            item["id"]: item
            for item in json.loads(store.get(client, response, "input").document)["output"]
        }

    def resolved(item: Item) -> Item:
        if item.kind != "item_reference":
            return item
        # An item's id contains its response's id.
        _, response, *_ = [*(item.id or "").split("_"), ""]
        if item.id not in (own := output(f"resp_{response}")):
            raise InputError(f"There is no item {item.id!r:.100}.", "input")
        return Item.model_validate(own[item.id])

    earlier = []
    if body.previous_response_id:
        earlier = json.loads(
            store.get(client, body.previous_response_id, "previous_response_id").items
        )
    items, size = list(map(Item.model_validate, earlier)), 0
    for item in body.input:
        items.append(found := resolved(item))
        # References are short, and could add up to far more than a body may hold.
        if found is not item and (size := size + len(found.model_dump_json())) > limits.BODY_BYTES:
            raise InputError("The items that input refers to are too large together.", "input")
    return items


class _Response(TranslatedResponse):
    id_prefix = "resp"

    def __init__(
        self, service: Service, body: ResponsesBody, store: ResponseStore, client: str
    ) -> None:
        self._items = _conversation(body, store, client)
        super().__init__(service, as_chat(body, self._items), streams=bool(body.stream))
        self._asked, self._store = body, store
        self._functions = {function.name: function for function in functions(body.tools or ())}
        self._token, self._numbers = secrets.token_hex(16), itertools.count()
        self._has_begun = False

    def document(self) -> Json:
        assert self.end
        reply, usage = self.end.reply, self.end.reply.usage
        is_cut = reply.finish_reason == "length"
        document: Json = self._envelope("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }
        if self._asked.store is not False:
            items = [item.model_dump(exclude_defaults=True) for item in self._items]
            items += document["output"]
            self._store.add(self.client, document["id"], Stored(encode(items), encode(document)))
        return document

    def streams_refusal(self, error: Exception) -> bool:
        return isinstance(error, PromptTooLongError)

    def first_chunk(self) -> str:
        return self.idle_chunk()

    def idle_chunk(self) -> str:
        """Repeats response.in_progress, since Codex's timer counts only events."""
        stages = ["in_progress"] if self._has_begun else ["created", "in_progress"]
        response: Json = self._envelope("in_progress") | {"output": []}
        self._has_begun = True
        return "".join(self._event(stage, response=response) for stage in stages)

    def opened(self, block: Block) -> Iterator[str]:
        item = self._item(block, "in_progress")
        item |= {key: [] for key in ("content", "summary") if key in item}
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._part_event(block, "added")

    def grown(self, block: Block, piece: str) -> Iterator[str]:
        # A custom tool's text is known only once its JSON is complete.
        if not self._is_custom(block):
            yield self._text_event(block, "delta", delta=piece)

    def closed(self, block: Block) -> Iterator[str]:
        item = self._closed_item(block)
        if self._is_custom(block):
            yield self._about(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._about(block, "custom_tool_call_input.done", input=item["input"])
        elif block.kind == "call":
            yield self._text_event(block, "done", arguments=block.text, name=item["name"])
        else:
            yield self._text_event(block, "done", text=block.text)
            yield self._part_event(block, "done")
        yield self._event("output_item.done", output_index=block.index, item=item)

    def last_chunk(self, error: ApiError | None) -> str:
        if error is None:
            document = self.document()
            return self._event(document["status"], response=document)
        usual = "invalid_prompt" if error.status < 500 else "server_error"
        is_overflow = (code := error.body["error"]["code"]) == "context_length_exceeded"
        cause = {"code": code if is_overflow else usual, "message": str(error)}
        return self._event("failed", response=self._envelope("failed") | {"error": cause})

    def _envelope(self, status: str) -> Json:
        asked = self._asked
        return {
            "id": f"resp_{self._token}",
            "object": "response",
            "created_at": int(self.created),
            "model": self.model,
            "status": status,
            "output": [
                self._closed_item(block)
                for block in (self.blocks if self.end else self.blocks[:-1])
            ],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "instructions": asked.instructions,
            "previous_response_id": asked.previous_response_id,
            "max_output_tokens": asked.max_output_tokens,
            "tools": [tool.model_dump(exclude_unset=True) for tool in asked.tools or ()],
            "tool_choice": asked.tool_choice or "auto",
            "parallel_tool_calls": self.params.parallel_tool_calls,
        }

    def _closed_item(self, block: Block) -> Json:
        is_cut = self.end and self.end.reply.finish_reason == "length" and block is self.blocks[-1]
        return self._item(block, "incomplete" if is_cut else "completed")

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._id(block), "status": status}
        if block.kind == "reasoning":
            parts = {"summary": [_summary_part(block)], "content": [_part(block)]}
            return {"type": "reasoning", **item, **parts}
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}
        function = self._functions.get(block.name)
        item |= {"call_id": block.id, "name": function.tool.name if function else block.name}
        item |= {"namespace": function.namespace} if function and function.namespace else {}
        if self._is_custom(block):
            return {
                "type": "custom_tool_call",
                **item,
                "input": str(as_object(block.text).get("input", "")),
            }
        return {"type": "function_call", **item, "arguments": block.text}

    def _is_custom(self, block: Block) -> bool:
        return block.name in self._functions and self._functions[block.name].tool.type == "custom"

    def _id(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{self._token}_{block.index}"

    def _streams_as_summary(self, block: Block) -> bool:
        """Returns whether a thought goes out as summary events, the only kind that Vercel's AI SDK
        reads. Sending both kinds would make other clients show it twice."""
        if block.kind != "reasoning":
            return False
        asked = (self._asked.model_extra or {}).get("reasoning")
        wants_summary = isinstance(asked, dict) and asked.get("summary") not in (None, "none")
        return wants_summary or "ai-sdk/openai/" in self.user_agent

    def _part_event(self, block: Block, stage: str) -> str:
        if self._streams_as_summary(block):
            name, part = f"reasoning_summary_part.{stage}", _summary_part(block)
            return self._about(block, name, summary_index=0, part=part)
        return self._about(block, f"content_part.{stage}", content_index=0, part=_part(block))

    def _text_event(self, block: Block, stage: str, **fields: Any) -> str:
        if block.kind == "call":
            return self._about(block, f"function_call_arguments.{stage}", **fields)
        if self._streams_as_summary(block):
            return self._about(block, f"reasoning_summary_text.{stage}", summary_index=0, **fields)
        fields |= {"logprobs": []} if block.kind == "text" else {}
        return self._about(block, f"{_PARTS[block.kind]}.{stage}", content_index=0, **fields)

    def _about(self, block: Block, name: str, /, **fields: Any) -> str:
        return self._event(name, item_id=self._id(block), output_index=block.index, **fields)

    def _event(self, name: str, /, **fields: Any) -> str:
        return server_event(
            {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
        )


def _summary_part(block: Block) -> Json:
    return {"type": "summary_text", "text": block.text}


def _part(block: Block) -> Json:
    part: Json = {"type": _PARTS[block.kind], "text": block.text}
    return part | {"annotations": []} if block.kind == "text" else part

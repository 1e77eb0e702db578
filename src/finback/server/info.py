"""The routes that generate nothing: models, health, metrics and the tokenizer."""

import asyncio

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import PlainTextResponse

from finback.api import LLM
from finback.engine.speculation.speculator import DraftCounts
from finback.errors import PromptTooLongError
from finback.server import limits
from finback.server.errors import ApiError
from finback.server.offers import Offer
from finback.server.protocols.openai.bodies import DetokenizeBody, TokenizeBody
from finback.server.protocols.openai.shapes import DraftStats, ModelCard, ModelList, Tokens
from finback.server.service import Client, Current
from finback.tokenizer.tokenizer import valid_text

models, router = APIRouter(), APIRouter()


@models.get("/models")
async def list_models(service: Current) -> ModelList:
    service.check_ready()  # scripts wait on this route, too
    await asyncio.to_thread(service.offers.refresh)
    cards = [_card(offer, name) for offer in service.offers.all for name in offer.names]
    return ModelList(object="list", data=cards)


@models.get("/models/{name:path}")
async def get_model(name: str, service: Current) -> ModelCard:
    return _card(await service.find(name, ""), name)


@models.post("/images/{rest:path}", include_in_schema=False)
@models.post("/audio/{rest:path}", include_in_schema=False)
async def not_text() -> None:
    message = "Finback makes only text and embeddings. Use another server for images and audio."
    raise ApiError(400, message, code="unsupported_route")


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(service: Current) -> dict[str, str]:
    """Answers 200, or 503 while the model loads and once the engine has stopped."""
    service.check_ready()
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: Current) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/debug/mtp_stats")
async def draft_stats(service: Current) -> DraftStats:
    """Counts the draft tokens of speculative decoding that were tried and accepted."""
    service.check_ready()
    instances = (each for each in service.manager.instances if not each.offer.dimensions)
    loaded = [each for each in instances if not (each.failure or each.is_retired)]
    each = [
        status.drafts
        for instance in loaded
        for status in instance.engine().statuses()
        if status.drafts
    ]
    kept = [sum(times) for times in zip(*(tally.kept for tally in each), strict=True)]
    tally = DraftCounts(kept, sum(tally.drafted for tally in each))
    checks = max(tally.checks, 1)
    return DraftStats(
        enabled=bool(each),
        method=loaded[0].plan.method if loaded else "none",
        total_draft_tokens=tally.drafted,
        total_accepted_tokens=tally.accepted,
        acceptance_rate=tally.accepted / max(tally.drafted, 1),
        average_tokens_per_forward=1 + tally.accepted / checks,
        distribution={str(count): times for count, times in enumerate(tally.kept)},
        distribution_percent={str(n): 100 * times / checks for n, times in enumerate(tally.kept)},
    )


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, service: Current, client: Client) -> Tokens:
    """Tokenizes a text, or the prompt that a chat with these messages would have."""
    offer = await service.offer(body.model, client)
    async with service.use(offer) as instance:
        return await asyncio.to_thread(_tokens, instance.llm, offer, body)


def _tokens(llm: LLM, offer: Offer, body: TokenizeBody) -> Tokens:
    given = body.text_or_messages()
    limit = llm.model.max_tokenized
    if not isinstance(given, str):
        tokens = offer.chat_prompt(llm, given, body.params()).tokens
    else:
        tokens = llm.tokenizer.encode(valid_text(given), limit := max(limit, limits.TOKENIZED))
        tokens = llm.tokenizer.with_bos(tokens) if body.add_special_tokens else tokens
    if len(tokens) > limit:
        raise PromptTooLongError(f"The text has over {limit} tokens. Send it in parts.")
    return Tokens(count=len(tokens), max_model_len=llm.context, tokens=tokens)


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, service: Current, client: Client) -> dict[str, str]:
    async with service.use(await service.offer(body.model, client)) as instance:
        tokens = await asyncio.to_thread(instance.llm.requests.token_ids, body.tokens, "tokens")
        return {"prompt": await asyncio.to_thread(instance.llm.tokenizer.decode, tokens)}


@router.get("/tokenizer_info")
async def tokenizer_info(
    service: Current, client: Client, model: str | None = None
) -> dict[str, str | bool | None]:
    async with service.use(await service.offer(model, client)) as instance:
        tokenizer, template = instance.llm.tokenizer, instance.llm.prompter.source
    return {
        **tokenizer.special_tokens,
        "add_bos_token": tokenizer.adds_bos,
        "chat_template": template,
    }


def _card(offer: Offer, name: str) -> ModelCard:
    return ModelCard(
        id=name,
        object="model",
        created=offer.created,
        owned_by="finback",
        max_model_len=offer.context,
        thinks=offer.thinks,
        embeds=bool(offer.dimensions),
    )

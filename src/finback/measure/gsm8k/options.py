"""The options of a GSM8K run."""

from dataclasses import dataclass

from finback.params import FLAG, TEXT, Options, integer, number, option


@dataclass(frozen=True, kw_only=True)
class EvalOptions(Options):
    base_url: str | None = option(TEXT, "Ask this OpenAI server; MODEL is then its served name.")
    api_key: str | None = option(TEXT, "The server's key. For OPENAI_BASE_URL: OPENAI_API_KEY.")
    timeout: float = option(number(0, 1e6, above=True), "Seconds that a request may take.", 3600.0)
    num_concurrent: int = option(integer(1, 1024), "Questions asked at once.", 16)
    data: str | None = option(
        TEXT, "JSON Lines with question and answer. Default: GSM8K's test set, downloaded."
    )
    examples: str | None = option(
        TEXT, "Where examples come from. Default: train.jsonl beside --data, else its other rows."
    )
    num_fewshot: int | None = option(integer(0), "Examples before each question. Default: 5.")
    chat: bool = option(FLAG, "Ask in a chat, with no examples, and let the model think.", False)
    limit: int | None = option(integer(1), "Ask only the first so many questions.")
    max_tokens: int | None = option(
        integer(1), "The most tokens in a reply. Default: 256; in a chat, the context's rest."
    )
    temperature: float | None = option(number(0, 100), "Default: 0; in a chat, the model's own.")
    think_budget: int | None = option(integer(0), "In a chat, the most tokens of thought.")
    votes: int | None = option(integer(1, 128), "In a chat, take the commonest of so many answers.")
    seed: int = option(integer(0), "For the choice of examples, and for sampling.", 1234)
    resume: str | None = option(TEXT, "Keep the replies in this file, and go on from those in it.")
    min: float | None = option(number(0, 1), "Exit with 1 if the flexible score is below this.")

"""The options of a GSM8K run."""

from dataclasses import dataclass

from finback.options.base import Options, option


@dataclass(frozen=True, kw_only=True)
class EvalOptions(Options):
    base_url: str | None = option("Ask this OpenAI server; MODEL is then its served name.")
    api_key: str | None = option("The server's key. For OPENAI_BASE_URL: OPENAI_API_KEY.")
    timeout: float = option("Seconds that a request may take.", 3600.0, gt=0, le=1e6)
    num_concurrent: int = option("Questions asked at once.", 16, ge=1, le=1024)
    data: str | None = option(
        "JSON Lines with question and answer. Default: GSM8K's test set, downloaded."
    )
    examples: str | None = option(
        "Where examples come from. Default: train.jsonl beside --data, else its other rows."
    )
    num_fewshot: int | None = option("Examples before each question. Default: 5.", ge=0)
    chat: bool = option("Ask in a chat, with no examples, and let the model think.", False)
    limit: int | None = option("Ask only the first so many questions.", ge=1)
    max_tokens: int | None = option(
        "The most tokens in a reply. Default: 256; in a chat, the context's rest.", ge=1
    )
    temperature: float | None = option("Default: 0; in a chat, the model's own.", ge=0, le=100)
    think_budget: int | None = option("In a chat, the most tokens of thought.", ge=0)
    votes: int | None = option("In a chat, take the commonest of so many answers.", ge=1, le=128)
    seed: int = option("For the choice of examples, and for sampling.", 1234, ge=0)
    resume: str | None = option("Keep the replies in this file, and go on from those in it.")
    min: float | None = option("Exit with 1 if the flexible score is below this.", ge=0, le=1)

"""Measures a grammar's cost in decode speed: SmolLM2-135M, one stream, no speculative decoding."""

import statistics

from benchmarks.turns import spread
from finback import LLM, SamplingParams

PROMPT = "List ten animals as a JSON array. Give each a name, its number of legs and a description."
FIELDS = {
    "name": {"type": "string"},
    "legs": {"type": "integer"},
    "description": {"type": "string"},
}
ANIMAL = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
SCHEMA = {"type": "array", "items": ANIMAL | {"additionalProperties": False}, "minItems": 10}


def main() -> None:
    llm, rates = LLM("smollm2-135m", method="none"), {"Free": [], "Under a schema": []}
    for seed in range(16):
        common = {"temperature": 0.6, "top_p": 0.95, "seed": seed, "max_tokens": 128}
        for own, form in zip(
            rates.values(), ({"ignore_eos": True}, {"json_schema": SCHEMA}), strict=True
        ):
            own.append(llm.chat(PROMPT, SamplingParams(**common, **form)).timings.tokens_per_second)
    for name, own in rates.items():
        print(f"{name}: {spread(own[1:])} tokens/s")  # the first turn warms up
    ratio = statistics.median(
        bound / free for free, bound in list(zip(*rates.values(), strict=True))[1:]
    )
    print(f"The grammar costs {1 - ratio:.1%}")


if __name__ == "__main__":
    main()

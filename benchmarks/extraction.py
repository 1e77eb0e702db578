"""Scores record extraction with the schema shown by default, pasted into the prompt, or hidden.

A model wrote the messages and their labels, before any was measured.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from finback import LLM, SamplingParams


class Booking(BaseModel):
    guest: str = Field(description="The surname of the guest, and nothing else")
    code: str | None = Field(
        description="The booking code such as AB-1234, or null if none is given"
    )
    nights: int = Field(description="How many nights the stay lasts")
    action: Literal["new", "change", "cancel"] = Field(description="What the guest wants done")
    pet: bool = Field(description="Whether an animal comes along")


# Each line is a message, and then its fields in the order above.
CASES = list(map(json.loads, Path(__file__).with_suffix(".jsonl").read_bytes().splitlines()))
PROMPT = "Extract the record."
PASTED = f"{PROMPT} Use this JSON schema: {json.dumps(Booking.model_json_schema())}"
WAYS = {"By default": (PROMPT, True), "Pasted in": (PASTED, False), "Hidden": (PROMPT, False)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm3-3b")
    parser.add_argument("--max-tokens", type=int, default=300)
    arguments = parser.parse_args()
    llm, fields = LLM(arguments.model), list(Booking.model_fields)
    llm.chat("Hello", SamplingParams(max_tokens=1))  # so that all share the system prompt
    print(f"| Schema | Replies that parse, of {len(CASES)} | Fields right, of {5 * len(CASES)} |")
    print("|---|---|---|")
    for way, (prompt, shown) in WAYS.items():
        params = SamplingParams(
            json_schema=Booking, show_schema=shown, seed=0, max_tokens=arguments.max_tokens
        )
        with ThreadPoolExecutor(len(CASES)) as workers:
            questions = (f"{prompt}\n\n{text}" for text, *_ in CASES)
            records = [r.parsed for r in workers.map(partial(llm.chat, params=params), questions)]
        right = sum(
            getattr(record, field) == label
            for record, (_, *labels) in zip(records, CASES, strict=True)
            for field, label in zip(fields, labels, strict=True)
            if record
        )
        print(f"| {way} | {sum(map(bool, records))} | {right} |", flush=True)


if __name__ == "__main__":
    main()

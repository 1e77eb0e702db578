"""Parses JSON files into pydantic models, with errors that name the file and the field."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from finback.errors import InputError, first_problem
from finback.files.text import read_json

# These bounds are far beyond any model, yet keep arithmetic on the values from overflowing.
Count = Annotated[int, Field(gt=0, le=1 << 40)]
Positive = Annotated[float, Field(ge=1e-20, le=1e20)]
TokenIds = Annotated[list[int], BeforeValidator(lambda ids: ids if type(ids) is list else [ids])]


class Document(BaseModel):
    """The base class of strictly typed JSON objects. A null field counts as absent."""

    # Setting str_max_length also makes pydantic check that each string is valid Unicode.
    model_config = ConfigDict(
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        str_max_length=1 << 30,
        protected_namespaces=(),
        defer_build=True,
    )

    @classmethod
    def parse(cls, data: Mapping[str, Any], origin: object) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            errors = error.errors()
            path, problem = first_problem(errors)
            if problem.startswith("should"):
                value = next(each["input"] for each in errors if each["loc"] == path)
                problem += f", not {json.dumps(value):.60}"
            name = ".".join(map(str, path))
            raise InputError(f"{origin}: {f'{name} {problem}'.strip()}.") from None

    @classmethod
    def read(cls, path: Path | None) -> Self:
        return cls.parse(read_object(path), path)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


def read_object(path: Path | None) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty one if `path` is None."""
    data = read_json(path) if path else {}
    if not isinstance(data, dict):
        raise InputError(f"{path} must hold a JSON object. Mend or replace it.")
    return data

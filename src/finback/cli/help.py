"""Formats --help with its flags grouped under headings."""

from typing import Any

from typer.core import TyperCommand


class Sectioned(TyperCommand):
    """A command whose help has headings. Typer's headings need Rich, which is slow to import."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = f"{parameter.param_type_name.title()}s"
                heading = getattr(parameter, "rich_help_panel", None) or usual
                sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)

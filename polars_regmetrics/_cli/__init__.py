"""The `regmetrics` command."""

from polars_regmetrics._cli.commands import main

__all__ = ["main"]

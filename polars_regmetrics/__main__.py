"""`python -m polars_regmetrics` is the `regmetrics` command."""

from polars_regmetrics._cli import main

if __name__ == "__main__":
    main(prog_name="regmetrics")

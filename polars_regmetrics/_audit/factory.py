"""`audit` and `load_state`, which create an `Audit`, and the `.reg` namespace of frames."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import polars as pl
lazy from numpy.typing import ArrayLike

from polars_regmetrics._audit.arguments import ModelLike, Models, RoleArguments
from polars_regmetrics._audit.methods import Audit
from polars_regmetrics._audit.opening import TableOpener
from polars_regmetrics._audit.preparing import TablePreparer
from polars_regmetrics._core.columns import Column, Columns, Frame
from polars_regmetrics._core.errors import InputError, check_number
lazy from polars_regmetrics._audit.runner import AnalysisRunner
lazy from polars_regmetrics._audit.states.runner import open_state_runner
lazy from polars_regmetrics._io.preparation.backtests import HistorySource

type ArrayModels = ArrayLike | Mapping[str, ArrayLike | ModelLike]


def audit(
    data: Any = None,
    *,
    actual: Column | ArrayLike | None = None,
    predicted: Models | ArrayModels | None = None,
    error: Models | ArrayModels | None = None,
    weight: Column | ArrayLike | None = None,
    cluster: Columns | ArrayLike | Literal[False] = None,
    fold: Columns | ArrayLike = None,
    time: Column | ArrayLike | None = None,
    independent: bool = False,
    series: Columns | ArrayLike = None,
    cutoff: Column | ArrayLike | None = None,
    history: Any = None,
    season: int = 1,
    average: Literal["series", "rows"] | None = None,
    model: Column | None = None,
    quantile_level: Column | None = None,
    sample_id: Column | None = None,
    interval_level: float | None = None,
    actuals: Any = None,
    keys: Columns = None,
    client: Any = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    date_format: str | None = None,
    sheet: str | None = None,
) -> Audit:
    """Assign roles to the columns of a table. `df.reg.audit(...)` is the same call.

    A role is a column's name, an expression, or an array or Series with a value for each row.

    Args:
        data: A Polars, pandas or Arrow table; a 2D array of features; or a path, glob, directory or
            list of paths. None where every role is an array.
        actual: The observed values.
        predicted: The models: columns, a selector, or a mapping from name to a column,
            `prm.quantiles(...)` or `prm.samples(...)`. Columns such as "ets-lo-80" and
            "ets-median" become quantiles of "ets", and those such as "0.1" of "mean".
        error: Instead of those two, one or more columns of actual minus predicted.
        weight: Each row's weight.
        cluster: Units, such as customers, whose rows are correlated. Several columns form one key.
            By default, the series of a panel and repeated ids are detected. False turns that off.
        fold: The columns that identify one fitted model of a cross-validation, the fold last.
            `compare` and `rank_models` then allow for the variance of training.
        time: A date or a number. Rows near in time are treated as correlated. Without this and
            `cluster`, the data's one varying date column is used.
        independent: Treat rows as independent, even if they have dates.
        series: The columns that identify a series of a backtest. Series are clusters.
        cutoff: The last time that each forecast could use. It gives the column `horizon`.
        history: A table or paths with the series, the time and the actual, for scaled metrics.
        season: The lag, in time steps, of the naive forecast that scales them.
        average: "series" computes a metric for each series and cutoff, and averages those; it is
            the default with `series`. "rows" pools all rows.
        model: In a long table, the column of the models' names.
        quantile_level: In a long table, the column of each prediction's level, between 0 and 1.
        sample_id: In a long table, the column that numbers a forecast's samples.
        interval_level: The nominal coverage of columns such as "yhat_lower" and "yhat_upper".
        actuals: Another table or paths with the column `actual`, which is joined on `keys`.
        keys: The columns that identify a row of `actuals`. Without that, those that identify one
            forecast, besides the series, the time and the cutoff: by default, the ones needed.
        client: A Dask client, whose workers each read some of the paths.
        encoding: The encoding of text files.
        decimal: The decimal mark of text files, "." or ",", where it is ambiguous.
        date_format: The format of dates in text files, where it is ambiguous.
        sheet: The sheet of a workbook, where several have the columns.

    Returns:
        An `Audit`.

    Raises:
        InputError: The roles contradict each other, a column is absent or has the wrong dtype, a
            file cannot be read, arrays differ in length, a key is duplicated, or a long table has
            conflicting actuals.

    Examples:
        >>> frame = pl.DataFrame({"y": [10, 20], "old": [12, 16], "new": [11, 19]})
        >>> audit = prm.audit(frame, actual="y", predicted=["old", "new"])
        >>> audit.evaluate().select("predicted", "mae").rows()
        [('old', 3.0), ('new', 1.0)]
    """
    columns = RoleArguments(
        actual=actual,
        predicted=predicted,
        error=error,
        weight=weight,
        cluster=None if cluster is False else cluster,
        fold=fold,
        time=time,
        series=series,
        cutoff=cutoff,
        model=model,
        quantile_level=quantile_level,
        sample_id=sample_id,
        keys=keys,
    )
    read_options = {
        "encoding": encoding,
        "decimal": decimal,
        "date_format": date_format,
        "sheet": sheet,
    }
    opener = TableOpener(data, actuals, columns, read_options)
    if client is not None and not opener.reads_files:
        raise InputError("Dask's workers read files. Pass paths, or omit client=.")
    columns = opener.columns
    columns.check_consistency(has_actuals=actuals is not None)
    if season != 1 and history is None:
        raise InputError(f"season={season!r} needs history=, the actuals before the forecasts.")
    past = None
    if history is not None:
        check_number("season", season, at_least=1, whole=True)
        past = HistorySource(opener.open_history(history), int(season))

    if interval_level is not None:
        check_number("interval_level", interval_level, above=0, below=1)
    preparer = TablePreparer(
        opener,
        past,
        average,
        interval_level,
        is_independent=independent,
        detects_series=cluster is not False,
        client=client,
    )
    return Audit(AnalysisRunner(opener.open_data(), preparer, client, past))


def load_state(paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> Audit:
    """Audit the files that `Audit.save_state` wrote, as if their rows were one table.

    Args:
        paths: A path, glob, directory or list of paths, in any order.

    Returns:
        An `Audit` without rows. It answers for the saved metrics, by any of the saved keys.

    Raises:
        InputError: A file is damaged, no state or of a newer format; two states differ in their
            roles, keys or metrics; or two have the same rows for one model.

    Examples:
        >>> for week, errors in enumerate([[1, -3], [5, 7]]):
        ...     audit = pl.DataFrame({"week": week, "err": errors}).reg.audit(error="err")
        ...     _ = audit.save_state(tmp / f"{week}.parquet", by="week")
        >>> prm.load_state(tmp).evaluate()["n", "mae"].row(0)
        (4, 4.0)
    """
    return Audit(open_state_runner(paths))


@pl.api.register_dataframe_namespace("reg")
@pl.api.register_lazyframe_namespace("reg")
class FrameNamespace:
    """The `.reg` namespace of DataFrames and LazyFrames."""

    def __init__(self, frame: Frame) -> None:
        self.audit = partial(audit, frame)
        self.audit.__doc__ = audit.__doc__

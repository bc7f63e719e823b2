"""The script that draws the page's charts."""

from contextlib import suppress
from functools import cache
from importlib import metadata

import platformdirs
lazy import altair as alt
lazy import vl_convert

from polars_regmetrics._core.output import write_atomically


@cache
def load_runtime() -> str:
    """Return Vega, Vega-Lite and Vega-Embed as one script. Bundling is slow, so it is cached."""
    versions = "-".join(
        f"{name}-{metadata.version(name)}" for name in ("altair", "vl-convert-python")
    )
    path = platformdirs.user_cache_path("polars-regmetrics") / f"{versions}.js"
    with suppress(OSError):
        return path.read_bytes().decode()
    version = ".".join(alt.VEGALITE_VERSION.split(".")[:2])
    script = str(vl_convert.javascript_bundle(vl_version=version))  # type: ignore[call-arg]
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, script)
    return script

"""Fixtures shared by the tests and the doctests."""

import os
from unittest.mock import patch

import polars as pl
import pytest

import polars_regmetrics as prm
from polars_regmetrics._definition.metric import REGISTRY

# Idle OpenMP and OpenBLAS threads spin, which slows parallel test workers and subprocesses.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def _doctest_namespace(doctest_namespace, request):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(pl=pl, prm=prm, tmp=request.getfixturevalue("tmp_path"))


@pytest.fixture(autouse=True)
def _isolated_metric_registry():
    with patch.dict(REGISTRY):
        yield

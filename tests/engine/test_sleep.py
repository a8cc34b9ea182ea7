"""The routes by which the router puts an engine to sleep. tests/system runs them on a real one."""

from argparse import Namespace
from unittest.mock import AsyncMock

import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient

from anycard_engine.middleware import first_answer, sleep


@pytest.mark.parametrize(
    ("after", "status"),
    [([-1.01, -2], 200), ([-1, -2.2], 500), ([-1, float("nan")], 500), ([-1], 500)],
)
def test_an_engine_that_wakes_with_other_output_says_so(monkeypatch, after, status):
    monkeypatch.setattr(first_answer, "answer", AsyncMock(side_effect=[[-1, -2], after]))
    app = FastAPI()
    app.state.engine_client = AsyncMock()
    sleep.add_routes(app)
    assert TestClient(app).post("/anycard/sleep").status_code == 200
    assert TestClient(app).post("/anycard/wake").status_code == status


def test_a_server_on_a_port_never_has_them(monkeypatch):
    assert not sleep.is_wanted(Namespace(uds="/run/engine"))
    monkeypatch.setenv("ANYCARD_ROUTED", "1")
    assert sleep.is_wanted(Namespace(uds="/run/engine")) and not sleep.is_wanted(
        Namespace(uds=None)
    )

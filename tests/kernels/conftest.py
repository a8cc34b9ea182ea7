"""These tests need only torch, triton and pytest: on a GPU if there is one, else interpreted."""

import os
import sys

import pytest
import torch

DEVICE = next((kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_available()), "cpu")
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
sys.path += filter(None, [os.environ.get("ANYCARD_TRITON")])


@pytest.fixture
def device():
    return DEVICE

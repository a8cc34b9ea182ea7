"""Our inline assembly in NumPy, so that Triton's interpreter can run each vendor's code path.

The two byte permutations are as NVIDIA's PTX manual and AMD's RDNA manual define them.
"""

from types import SimpleNamespace

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from anycard_engine.kernels.triton_tables import PINNED


def _byte(low, high, index):
    return np.where(index & 4, high, low) >> 8 * (index & 3) & 255


def _prmt(low, high, picks):
    """A pick's top bit asks for the sign of its byte, in all eight bits."""
    result = np.zeros_like(picks)
    for place in range(4):
        pick = picks >> 4 * place & 15
        byte = _byte(low, high, pick)
        result |= np.where(pick & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _v_perm(high, low, picks):
    result = np.zeros_like(picks)
    for place in range(4):
        pick = picks >> 8 * place & 255
        assert (pick < 8).all(), "larger picks give signs and constants"
        result |= _byte(low, high, pick) << 8 * place
    return result


def _run(builder, text, constraints, values, types, is_pure, pack):
    if text in ("", PINNED.value):
        data = values[0].data
    else:
        name, _, *operands = text.rstrip(";").replace(",", "").split()
        instruction = {"prmt.b32": _prmt, "v_perm_b32": _v_perm}[name]
        data = instruction(*(values[int(one[1:]) - 1].data.view(np.uint32) for one in operands))
    return SimpleNamespace(get_result=lambda _: TensorHandle(data, values[0].dtype))


def emulate(monkeypatch):
    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", _run)

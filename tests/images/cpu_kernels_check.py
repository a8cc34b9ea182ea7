"""Compares our CPU kernels with plain torch, wherever this Python finds them, and prints JSON."""

import json
import re
from pathlib import Path

import torch

from anycard_engine.kernels import packed

WIDTH, INNER, GROUP, EXPERTS, TOKENS = 256, 128, 32, 4, 19


def four_bit(rows, columns):
    """A random matrix for the kernels, and the same one in floats."""
    codes = torch.randint(16, (rows, columns))
    scales = (torch.rand(rows, columns // GROUP) / 50 + 0.01).bfloat16()
    words = (codes.view(rows, -1, 8) << torch.arange(0, 32, 4)).sum(2).int()
    tensors = packed.in_panels(words), packed.in_panels(scales), None, None
    matrix = packed.Matrix(*tensors, bits=4, group=GROUP, rows=rows, inputs=columns)
    return matrix, (codes - 8) * scales.float().repeat_interleave(GROUP, 1)


def error(ours, expected):
    return ((ours.float() - expected).norm() / expected.norm()).item()


def errors(path):
    x = torch.randn(TOKENS, WIDTH).bfloat16()
    gate_up = [four_bit(2 * INNER, WIDTH) for _ in range(EXPERTS)]
    down = [four_bit(WIDTH, INNER) for _ in range(EXPERTS)]
    shares, ids = torch.randn(TOKENS, EXPERTS).softmax(1).topk(2)
    expected = torch.zeros(TOKENS, WIDTH)
    for expert in range(EXPERTS):
        gate, up = (x.float() @ gate_up[expert][1].T).chunk(2, 1)
        share = (shares * (ids == expert)).sum(1, keepdim=True)
        expected += share * ((torch.nn.functional.silu(gate) * up) @ down[expert][1].T)
    tables = [packed.Experts([[matrix] for matrix, _ in part], path) for part in (gate_up, down)]
    matrix, floats = gate_up[0]
    return {
        f"linear on {path}": error(packed.Linear([matrix], path)(x), x.float() @ floats.T),
        f"mixture on {path}": error(packed.mixture(*tables, x, shares, ids), expected),
    }


def openmp_runtimes():
    maps = Path("/proc/self/maps").read_text()
    return sorted(set(re.findall(r"/\S*/lib[gi]?omp\S*", maps)))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(2)
    torchs_own = openmp_runtimes()
    found = {name: size for path in packed.paths() for name, size in errors(path).items()}
    openmp = {"before": torchs_own, "after": openmp_runtimes()}
    print(json.dumps({"torch": torch.__version__, "errors": found, "openmp": openmp}))

"""Prints the instructions for each weight in our kernels' inner loops, compiled for an absent card.

PYTHONPATH=src python tests/kernels/instruction_counts.py gfx1100
"""

import re
import subprocess
import sys
import tempfile

import triton
from ahead_of_time import BF16, FP16, launch, stand_in_for

# A prime number of steps in each kernel, so that no compiler unrolls the loop evenly.
COLUMNS = 4096 * 31
# Its encoding, bits and group.
LAYOUTS = {
    "4-bit g128": ("int", 4, 128),
    "4-bit g32": ("int", 4, 32),
    "4-bit g16": ("int", 4, 16),
    "MXFP4": ("mxfp4", 4, 32),
    "NVFP4": ("nvfp4", 4, 16),
    "8-bit g128": ("int", 8, 128),
    "FP8 g128": ("fp8", 8, 128),
    "FP8 by row": ("fp8", 8, COLUMNS),
    "MXFP8": ("mxfp8", 8, 32),
    "Q4_K": ("q4_k", 4, 256),
    "Q5_K": ("q5_k", 5, 256),
    "Q6_K": ("q6_k", 6, 256),
    "IQ4_XS": ("iq4_xs", 4, 256),
}
BATCHES = [(1, BF16), (16, BF16), (16, FP16)]


def listing(kernel):
    """Instructions and labels, a line each."""
    if "amdgcn" in kernel.asm:
        return re.findall(r"^\.LBB\w+:|^\t[a-z].*", kernel.asm["amdgcn"], re.MULTILINE)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, cubin.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return re.findall(r"^\.L_x_\d+:|(?<=\*/) +[@A-Z].*;", text, re.MULTILINE)


def longest_loop(lines):
    labels, loops = {}, []
    for index, line in enumerate(lines):
        if line.endswith(":"):
            labels[line[:-1]] = index
        elif (target := re.search(r"\.L\w+", line)) and target[0] in labels:
            loops.append(lines[labels[target[0]] : index + 1])
    return max(loops, key=len)


def per_weight(kernel):
    """Radeon's waits and scheduling hints are left out, and a dual instruction counts as two."""
    loop = longest_loop(listing(kernel))
    count = sum(
        1 + ("::" in line) for line in loop if not re.match(r"\.|\ts_(wait|delay|clause)", line)
    )
    size = {kernel.src.fn.arg_names[at[0]]: value for at, value in kernel.src.constants.items()}
    if kernel.name == "vector_kernel":
        return count / (size["ROWS"] * size["WORDS"] * 32 / size["BITS"])
    return count / (size["BLOCK_N"] * size["BLOCK_K"] / (32 * kernel.metadata.num_warps))


if __name__ == "__main__":
    compiled = stand_in_for(sys.argv[1])
    print("| Layout | 1 token | 16 tokens, bf16 | 16 tokens, fp16 |\n|---|---|---|---|")
    for name, (encoding, bits, group) in LAYOUTS.items():
        counts = []
        for tokens, dtype in BATCHES:
            compiled.clear()
            launch(tokens, dtype, bits, group, False, COLUMNS, "linear", encoding)
            counts.append(f"{per_weight(compiled[0]):.1f}")
        print(f"| {name} | {' | '.join(counts)} |", flush=True)

"""SmolLM2's perplexity on our CPU kernels, beside the same weights dequantized in float32."""

import argparse
import sys

from anycard_engine.kernels import packed
from support import jobs, perplexity

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=perplexity.MODEL)
parser.add_argument("--windows", type=int, default=16, help=f"of {perplexity.WINDOW} tokens")
args = parser.parse_args()
given = args.model, args.windows

work = [(perplexity.dequantized, given)]
work += [(perplexity.served, (*given, path)) for path in packed.paths()]
reference, *ours = results = jobs.run(work, HF_HUB_OFFLINE="0")
if failed := [result["traceback"] for result in results if isinstance(result, dict)]:
    sys.exit(failed[0])
print(f"{args.model} at 4 bits, on {len(reference)} tokens")
print(f"{'dequantized':14}{perplexity.of(reference):8.3f}")
for path, found in zip(packed.paths(), ours, strict=True):
    change = perplexity.of(found) / perplexity.of(reference) - 1
    gap = sum(abs(a - b) for a, b in zip(found, reference, strict=True)) / len(found)
    print(f"{path:14}{perplexity.of(found):8.3f}{change:+8.2%}   a token is off by {gap:.3f} nats")

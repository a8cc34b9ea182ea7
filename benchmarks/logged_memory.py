"""How far `anycard check` is from the weights and KV caches that vLLM logged on real cards."""

import tempfile
from pathlib import Path

from support import logged


def error(predicted: int, gib: float) -> str:
    return f"{predicted / logged.GIB / gib - 1:+.1%}"


def cells(row: logged.Row, scratch: Path) -> list[str]:
    spent = logged.judge(row, scratch).memory[0]
    name = f"{row.model}, MTP" if "speculative-config" in row.args else row.model
    found = [name, f"{row.ranks} x {row.card}".removeprefix("1 x ")]
    found += [f"{row.weights:.2f}", error(spent.weights, row.weights)] if row.weights else ["", ""]
    found.append(", ".join(map(str, row.caches)))
    for usage in (spent, logged.judge(row, scratch, reserve=False).memory[0]):
        found.append(", ".join(error(usage.kv_cache, cache) for cache in row.caches))
    return found


def main() -> None:
    titles = ["Model", "Cards", "Logged weights, GiB", "Error", "Logged KV cache, GiB", "Error"]
    titles.append("Without vLLM's reserve")
    sets = {"Hybrids, fitted": logged.FITTED, "Hybrids, held out": logged.HELD_OUT}
    with tempfile.TemporaryDirectory() as scratch:
        for name, rows in (sets | {"Others": logged.ROWS}).items():
            print(f"\n{name}\n\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
            for row in rows:
                print(f"| {' | '.join(cells(row, Path(scratch)))} |")


if __name__ == "__main__":
    main()

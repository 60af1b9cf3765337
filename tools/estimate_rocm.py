"""Estimate a prompt and a decode step of Qwen3.5-35B-A3B on AMD cards, from the interpreter's counts.

    estimate_rocm.py REPORT

REPORT is that of `generate --max-tokens 2 --draft 0` on four of the model's layers. docs/rocm.md has the method.
"""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

Launch = dict[str, Any]

# The model's 40 layers are this many times the same four.
REPEATS = 10
LAUNCH_SECONDS = 2e-6


class Card(NamedTuple):
    name: str
    bytes_a_second: float
    instructions_a_second: float
    # How many vector instructions take as long as one of the matrix instructions that the kernels use.
    matrix_cost: int
    # Whether a SIMD can do both kinds at once.
    overlaps: bool


CARDS = {
    "gfx1100": [Card("7900 XTX", 960e9, 480e9, 32, False), Card("8060S", 256e9, 232e9, 32, False)],
    "gfx942": [Card("MI300X", 5300e9, 638e9, 4, True)],
}


def moved(launch: Launch) -> int:
    """Bytes that are read again come from a cache."""
    read = (min(sum(it["loaded"].values()) + it["scalar_loaded"], it["extent"]) for it in launch["buffers"])
    return int(sum(read) + sum(it["stored"] for it in launch["buffers"]))


def bounds(launch: Launch, card: Card) -> dict[str, float]:
    """Seconds for memory, and for arithmetic under the name of its larger part."""
    vector = launch["instructions"]["vector_alu"] / card.instructions_a_second
    matrix = launch["instructions"]["matrix"] * card.matrix_cost / card.instructions_a_second
    arithmetic = max(vector, matrix) if card.overlaps else vector + matrix
    return {"memory": moved(launch) / card.bytes_a_second, "vector" if vector > matrix else "matrix": arithmetic}


def describe(name: str, launches: list[Launch]) -> None:
    # The embedding comes before the layers, and the last norm starts what follows them.
    end = max(at for at, launch in enumerate(launches) if launch["kernel"].startswith("rms_norm"))
    whole = launches[:1] + launches[1:end] * REPEATS + launches[end:]
    counts = {kind: f"{sum(it['instructions'][kind] for it in whole):.3g}" for kind in ("vector_alu", "matrix")}
    print(f"{name}: {len(whole)} kernels, {sum(map(moved, whole)):.3g} bytes, {counts}")
    for card in CARDS[launches[0]["target"]]:
        seconds = {"launches": LAUNCH_SECONDS * len(whole)}
        for launch in whole:
            kind, time = max(bounds(launch, card).items(), key=lambda bound: bound[1])
            seconds[kind] = seconds.get(kind, 0) + time
        parts = ", ".join(f"{kind} {1e3 * time:.2f}" for kind, time in seconds.items())
        print(f"  {card.name}: {1e3 * sum(seconds.values()):.2f} ms ({parts})")


def main() -> None:
    launches = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    starts = [at for at, launch in enumerate(launches) if launch["kernel"].startswith("embedding")]
    passes = [launches[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    describe("prompt", max(passes, key=lambda it: sum(map(moved, it))))
    describe("decode step", passes[-1])


if __name__ == "__main__":
    main()

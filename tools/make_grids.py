"""Write the codebooks of the IQ1, IQ2 and IQ3 types, which are constants of GGML's formats.

They come from llama.cpp's gguf package (MIT licence, copyright the ggml authors). The file has the grids one after
another, in the order of `GRIDS`. Each byte is a level plus `ZERO`.
"""

from pathlib import Path

import gguf
import numpy as np

DESTINATION = Path(__file__).resolve().parent.parent / "burn-moe-rocm" / "src" / "packed" / "grids.bin"
ZERO = 64
GRIDS = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ1_S"]


def levels(name: str) -> np.ndarray:
    """The grid's values as whole numbers. IQ1's count in eighths, and include the positive offset."""
    kind = getattr(gguf.quants, name)
    kind.init_grid()
    return 8 * kind.grid + 1 if name == "IQ1_S" else kind.grid


def main() -> None:
    """Write the file."""
    DESTINATION.write_bytes(b"".join((levels(name) + ZERO).astype(np.uint8).tobytes() for name in GRIDS))


if __name__ == "__main__":
    main()

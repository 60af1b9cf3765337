"""Write random blocks of every supported GGUF type, with the values that llama.cpp's gguf package decodes."""

import zlib
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

DESTINATION = Path(__file__).resolve().parent.parent / "burn-moe-rocm" / "tests" / "data" / "blocks.safetensors"
VALUES = 2048
MXFP4_EXPONENTS = range(122, 131)
# The byte offsets of each type's F16 fields: the scale, then the minimum or its scale.
SCALE_OFFSETS: dict[str, tuple[int, ...]] = {
    "Q4_0": (0,),
    "Q4_1": (0, 2),
    "Q5_0": (0,),
    "Q5_1": (0, 2),
    "Q8_0": (0,),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "IQ4_NL": (0,),
    "IQ4_XS": (0,),
    "MXFP4": (),
    "IQ3_S": (0,),
    "IQ3_XXS": (0,),
    "IQ2_S": (0,),
    "IQ2_XS": (0,),
    "IQ2_XXS": (0,),
    "IQ1_M": (0,),
    "IQ1_S": (0,),
    "NVFP4": (),
}


def decode(name: str, blocks: np.ndarray) -> np.ndarray:
    """The blocks' values, in order."""
    return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name]).reshape(-1)


def with_scales(name: str, blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """A copy of the blocks with their F16 fields set to `scales`, which is [fields, blocks]."""
    blocks = blocks.copy()
    for offset, values in zip(SCALE_OFFSETS[name], scales, strict=True):
        halves = values.astype("<f2")[:, None].view(np.uint8)
        if name == "IQ1_M":
            # Its factor lies in the top nibbles of the last four half words.
            nibbles = np.stack([halves & 15, halves >> 4], axis=-1).reshape(-1, 4)
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        else:
            blocks[:, offset : offset + 2] = halves
    return blocks


def draw_blocks(name: str) -> np.ndarray:
    """Blocks that are random in every byte, but for scales that keep the values near 1."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    count, fields = VALUES // block_values, len(SCALE_OFFSETS[name])
    blocks = random.randint(0, 256, (count, block_bytes), dtype=np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = random.permutation(np.resize(MXFP4_EXPONENTS, count))
        return blocks
    if name == "NVFP4":
        # E4M3 scales from the subnormal ones up to a half.
        blocks[:, :4] = random.randint(0, 49, (count, 4))
        return blocks
    signs = np.stack([random.permutation(np.resize([1.0, -1.0], count)) for _ in range(fields)])
    scales = signs * random.uniform(0.5, 1.5, signs.shape)
    # Each field gets an equal share of the variance, so that neither hides a mistake in the other.
    for field, alone in enumerate(np.eye(fields)):
        scales[field] /= decode(name, with_scales(name, blocks, scales * alone[:, None])).std() * fields**0.5
    return with_scales(name, blocks, scales)


def main() -> None:
    """Write the file."""
    tensors: dict[str, np.ndarray] = {}
    for name in SCALE_OFFSETS:
        blocks = draw_blocks(name)
        expected = decode(name, blocks)
        assert np.isfinite(expected).all(), name
        tensors |= {name: blocks, f"{name}.expected": expected}
        print(f"{name}: {list(blocks.shape)}, standard deviation {expected.std():.2f}")
    DESTINATION.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, DESTINATION)


if __name__ == "__main__":
    main()

"""Write random matrices in NVFP4 and FP8, with the values that compressed-tensors and the gguf package decode."""

from pathlib import Path

import gguf
import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file

FOLDER = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "quantised"
SHAPE = (32, 256)
# Dividing by a power of two and multiplying by its inverse round alike, so one matrix serves both conventions.
GLOBAL_SCALE = 512.0

Tensors = dict[str, torch.Tensor]


def nvfp4() -> Tensors:
    """A matrix as compressed-tensors packs it, and under ModelOpt's names, where the global scale multiplies."""
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    weight, divisor = torch.randn(SHAPE), torch.tensor([GLOBAL_SCALE])
    groups = weight.unflatten(1, (-1, 16))
    scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, global_scale=divisor)
    state = {"weight": weight, "weight_scale": scale, "weight_global_scale": divisor}
    stored = BaseCompressor.get_value_from_registry("nvfp4-pack-quantized").compress(state, scheme)
    codes = unpack_fp4_from_uint8(stored["weight_packed"], *SHAPE, dtype=torch.float32)
    expected = dequantize(codes, stored["weight_scale"].float(), args=scheme.weights, global_scale=divisor)
    return {f"nvfp4.{part}": tensor for part, tensor in (stored | {"expected": expected}).items()} | {
        "model_opt.weight": stored["weight_packed"],
        "model_opt.weight_scale": stored["weight_scale"],
        "model_opt.weight_scale_2": 1 / divisor[0],
        "model_opt.expected": expected,
    }


def fp8(strategy: str) -> Tensors:
    """A matrix with a scale for each row, or one for all."""
    arguments = QuantizationArgs(num_bits=8, type="float", strategy=strategy)
    codes = (40 * torch.randn(SHAPE)).to(torch.float8_e4m3fn)
    scale = torch.rand((SHAPE[0], 1) if strategy == "channel" else ())
    parts = {"weight": codes, "weight_scale": scale, "expected": dequantize(codes, scale, args=arguments)}
    return {f"fp8_{strategy}.{part}": tensor for part, tensor in parts.items()}


def write_gguf() -> None:
    """Three experts in GGML's blocks, each with a scale of its own."""
    kind = gguf.GGMLQuantizationType.NVFP4
    blocks = np.random.RandomState(0).randint(0, 127, (3, 4, 72), dtype=np.uint8)
    scales = np.array([0.5, 4.0, 0.125], dtype=np.float32)
    writer = gguf.GGUFWriter(FOLDER / "nvfp4.gguf", "none")
    writer.add_tensor("experts.weight", blocks, raw_dtype=kind)
    writer.add_tensor("experts.scale", scales)
    writer.add_tensor("expected", gguf.quants.dequantize(blocks, kind) * scales[:, None, None])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    """Write both files."""
    torch.manual_seed(0)
    tensors = nvfp4() | fp8("channel") | fp8("tensor")
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, FOLDER / "scaled_floats.safetensors")
    write_gguf()


if __name__ == "__main__":
    main()

"""Write PyTorch's gradients for the tests of training.

For two fixtures, a folder in tests/fixtures/training has an adapter on every projection and expert, and the gradients
of the loss on the fixture's prompt: the adapter's, and without it those of the routers and the small tensors.
`burn-moe-rocm/tests/data/layer.safetensors` has a layer's inputs, weights and gradients, for both kinds of router.
"""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

ROOT = Path(__file__).resolve().parent.parent
RANK, ALPHA = 2, 3
Tensors = dict[str, torch.Tensor]


def leaf(*shape: int, deviation: float) -> torch.Tensor:
    return (torch.randn(shape) * deviation).requires_grad_()


def adapted(weights: Tensors, adapter: Tensors) -> Tensors:
    """The weights with random adapters merged in, whose halves go into `adapter`."""

    def change(module: str, out: int, depth: int) -> torch.Tensor:
        a = adapter[f"base_model.model.{module}.lora_A.weight"] = leaf(RANK, depth, deviation=depth**-0.5)
        b = adapter[f"base_model.model.{module}.lora_B.weight"] = leaf(out, RANK, deviation=0.05)
        return ALPHA / RANK * b @ a

    merged = {}
    for name, weight in weights.items():
        module, last = name.rsplit(".", 1)
        if module.endswith(".experts"):
            parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
            experts, rows, depth = weight.shape
            each = [
                [change(f"{module}.{at}.{part}", rows // len(parts), depth) for part in parts] for at in range(experts)
            ]
            merged[name] = weight.detach() + torch.stack([torch.cat(halves) for halves in each])
        elif "_proj" in module and not module.endswith("kv_b_proj"):
            merged[name] = weight.detach() + change(module, *weight.shape)
    return merged


def write_model_gradients(folder: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = load_file(folder / "reference.safetensors")["input_ids"].reshape(1, -1)
    weights = dict(model.named_parameters())
    small = {
        name: it for name, it in weights.items() if it.ndim == 1 or name.endswith(("conv1d.weight", ".gate.weight"))
    }
    adapter: Tensors = {}
    found: Tensors = {}
    for name, leaves, merged in [("loss", small, {}), ("adapted_loss", adapter, adapted(weights, adapter))]:
        loss = torch.func.functional_call(model, merged, (ids,), {"labels": ids, "use_cache": False}).loss
        found[name] = loss.detach().reshape(1)
        found |= dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))

    out = folder.parent / "training" / folder.name
    out.mkdir(parents=True, exist_ok=True)
    save_file({name: it.contiguous() for name, it in found.items()}, out / "gradients.safetensors")
    save_file({name: it.detach() for name, it in adapter.items()}, out / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA}
    (out / "adapter_config.json").write_text(json.dumps(settings) + "\n")


def write_layer_gradients(path: Path) -> None:
    experts, top_k, hidden, width = 6, 2, 24, 16
    leaves = {"x": leaf(2, 9, hidden, deviation=1), "scorer": leaf(experts, hidden, deviation=0.3)}
    for prefix, count in [("", experts), ("shared_", 1)]:
        leaves[f"{prefix}gate_up"] = leaf(count, 2 * width, hidden, deviation=0.2)
        leaves[f"{prefix}down"] = leaf(count, hidden, width, deviation=0.2)
    found = {name: it.detach() for name, it in leaves.items()}
    found |= {"upstream": torch.randn(2, 9, hidden), "bias": torch.randn(experts) * 0.2}

    def every_expert(prefix: str) -> torch.Tensor:
        gate, up = torch.einsum("bth,eoh->bteo", leaves["x"], leaves[f"{prefix}gate_up"]).chunk(2, -1)
        return torch.einsum("btew,ehw->bteh", torch.nn.functional.silu(gate) * up, leaves[f"{prefix}down"])

    for kind in ["softmax", "sigmoid"]:
        logits = leaves["x"] @ leaves["scorer"].T
        scores = logits.softmax(-1) if kind == "softmax" else logits.sigmoid()
        ids = (scores if kind == "softmax" else scores + found["bias"]).topk(top_k).indices
        chosen = torch.zeros_like(scores).scatter(-1, ids, 1)
        weights = scores * chosen / (scores * chosen).sum(-1, keepdim=True)
        out = (every_expert("") * weights[..., None]).sum(2) + every_expert("shared_")[:, :, 0]
        if kind == "softmax":
            balance = load_balancing_loss_func((logits.flatten(0, 1),), experts, top_k)
        else:
            balance = experts * ((scores / scores.sum(-1, keepdim=True)).mean((0, 1)) * chosen.mean((0, 1))).sum()
        gradients = torch.autograd.grad((out * found["upstream"]).sum() + 10 * balance, list(leaves.values()))
        results = dict(zip(leaves, gradients, strict=True)) | {"out": out, "balance": balance.reshape(1)}
        found |= {f"{kind}.{name}": it.detach().contiguous() for name, it in results.items()}
    save_file(found, path)


def main() -> None:
    torch.manual_seed(0)
    write_layer_gradients(ROOT / "burn-moe-rocm" / "tests" / "data" / "layer.safetensors")
    for name in ["qwen3_5_moe", "deepseek_v2_lite"]:
        write_model_gradients(ROOT / "tests" / "fixtures" / name)


if __name__ == "__main__":
    main()

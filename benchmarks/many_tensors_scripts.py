"""The makers of files for many_tensors.py, and the scripts that it times trainvet against."""

import os
import sys

EXPERTS, WIDTH, EXPERT_WIDTH, VOCABULARY = 497, 32, 16, 1000  # 1,500 tensors in a layer
RANKS = 64


def expert_shapes(layers: int) -> dict[str, tuple[int, ...]]:
    """The tensors of a narrow Qwen3 mixture of experts."""
    up, down = (EXPERT_WIDTH, WIDTH), (WIDTH, EXPERT_WIDTH)
    layer = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    layer |= {"self_attn.q_norm": (WIDTH // 4,), "self_attn.k_norm": (WIDTH // 4,)}
    layer["mlp.gate"] = (EXPERTS, WIDTH)
    for expert in range(EXPERTS):
        for name, shape in (("gate", up), ("up", up), ("down", down)):
            layer[f"mlp.experts.{expert}.{name}_proj"] = shape
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    modules = {"model.embed_tokens": (VOCABULARY, WIDTH)}
    modules |= {f"model.layers.{n}.{name}": s for n in range(layers) for name, s in layer.items()}
    modules |= {"model.norm": (WIDTH,), "lm_head": (VOCABULARY, WIDTH)}
    return {f"{name}.weight": shape for name, shape in modules.items()}


def make_experts(folder: str, layers: str, seed: str = "0") -> None:
    """A model folder as transformers writes it, with five shards for every two layers."""
    import json

    import torch
    from safetensors.torch import save_file

    torch.manual_seed(int(seed))
    os.makedirs(folder)
    shapes = expert_shapes(int(layers))
    names, count = list(shapes), int(layers) * 5 // 2
    index = {"metadata": {"total_size": 0}, "weight_map": {}}
    for number in range(count):
        file = f"model-{number + 1:05}-of-{count:05}.safetensors"
        share = names[len(names) * number // count : len(names) * (number + 1) // count]
        shard = {n: (torch.randn(shapes[n]) * 0.02 + ("norm" in n)).bfloat16() for n in share}
        save_file(shard, os.path.join(folder, file), {"format": "pt"})
        index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in shard.values())
        index["weight_map"] |= dict.fromkeys(shard, file)
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "hidden_size": WIDTH,
        "moe_intermediate_size": EXPERT_WIDTH,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "num_experts": EXPERTS,
        "num_hidden_layers": int(layers),
        "tie_word_embeddings": False,
        "vocab_size": VOCABULARY,
    }
    for name, content in (("model.safetensors.index.json", index), ("config.json", config)):
        with open(os.path.join(folder, name), "w") as file:
            json.dump(content, file, indent=2, sort_keys=True)


def get_model(layers: int = 60):
    """The module that `make_experts` saves, without a forward pass."""
    import torch
    from torch import nn

    root = nn.Module()
    modules = {"": root}

    def module_at(path: str) -> nn.Module:
        if path not in modules:
            parent, _, name = path.rpartition(".")
            module_at(parent).add_module(name, modules.setdefault(path, nn.Module()))
        return modules[path]

    for name, shape in expert_shapes(layers).items():
        weight = nn.Parameter(torch.empty(shape, dtype=torch.bfloat16))
        module_at(name.removesuffix(".weight")).weight = weight
    return root


def build_model(layers: str) -> None:
    """The least that `dryload --meta` has to do."""
    import torch

    with torch.device("meta"):
        get_model(int(layers))
    os._exit(0)  # freeing the modules takes a while


def list_shards(folder: str) -> None:
    from safetensors import safe_open

    listed = {}
    for file in sorted(os.listdir(folder)):
        if file.endswith(".safetensors"):
            with safe_open(os.path.join(folder, file), "numpy") as shard:
                for name in shard.keys():  # noqa: SIM118
                    tensor = shard.get_slice(name)
                    listed[name] = tensor.get_shape(), tensor.get_dtype()
    print(len(listed))


def make_distributed(folder: str, chunks: str) -> None:
    """What 64 ranks would save with torch.distributed.checkpoint, made in one process."""
    import io
    import pickle

    import torch
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    os.makedirs(folder)
    torch.save(torch.randn(2, 8), chunk := io.BytesIO())
    length, count = chunk.tell(), int(chunks) // RANKS
    files = [f"__{rank}_0.distcp" for rank in range(RANKS)]
    for name in files:
        with open(os.path.join(folder, name), "wb") as file:
            file.write(chunk.getvalue() * count)
    index = dcp.Metadata({}, planner_data={}, storage_data={})
    for number in range(count):
        key = f"layers.{number // 125}.experts.{number % 125}.weight"
        name, parts = f"model.{key}", []
        for rank in range(RANKS):
            offsets = torch.Size([2 * rank, 0])
            parts.append(dcp.ChunkStorageMetadata(offsets, torch.Size([2, 8])))
            place = _StorageInfo(files[rank], number * length, length)
            index.storage_data[dcp.MetadataIndex(name, offsets, rank)] = place
        properties, size = dcp.TensorProperties(torch.float32), torch.Size([2 * RANKS, 8])
        index.state_dict_metadata[name] = dcp.TensorStorageMetadata(properties, size, parts)
        index.planner_data[name] = ("model", key)
    with open(os.path.join(folder, ".metadata"), "wb") as file:
        pickle.dump(index, file)


def make_small_tensors(path: str, count: str, kind: str = "healthy") -> None:
    import torch

    fill = torch.nan if kind == "nan" else 0
    names = (f"layers.{n // 100}.experts.{n % 100}.weight" for n in range(int(count)))
    torch.save({name: torch.randn(16, 16) + fill for name in names}, path)


def torch_loop(path: str) -> None:
    """It prints Python's numbers, since printing a tensor takes far longer than the statistics."""
    import torch

    for name, tensor in torch.load(path, mmap=True).items():
        low, high = torch.aminmax(tensor)
        print(name, low.item(), high.item(), tensor.mean().item(), tensor.std().item())


def make_square(path: str, side: str, order: str) -> None:
    """The same values, stored by rows or by columns."""
    import torch

    torch.manual_seed(0)
    tensor = torch.randn(int(side), 1) * torch.randn(int(side))
    torch.save({"weight": tensor if order == "rows" else tensor.t().contiguous().t()}, path)


def make_token_lists(path: str, count: str) -> None:
    import pickle

    import numpy as np

    with open(path, "wb") as file:
        pickle.dump(
            np.random.default_rng(0).integers(50_257, size=(int(count), 512)).tolist(), file
        )


def load_pickle(path: str) -> None:
    import pickle

    with open(path, "rb") as file:
        print(len(pickle.load(file)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

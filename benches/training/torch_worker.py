"""The benchmark's training steps in eager PyTorch, with SDPA and the fused AdamW.

Usage: torch_worker.py INPUTS HEAD_DIM. Prints the same JSON as the Rust workers. Its peak RSS
excludes what importing torch costs.
"""

import json
import struct
import sys
import time

import torch
import torch.nn.functional as F

LEARNING_RATE = 1e-4
EPS = 1e-5


def read_status_mib(key):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) / 1024 for line in status if line.startswith(key))


def load_tensors(path):
    with open(path, "rb") as file:
        (header_len,) = struct.unpack("<Q", file.read(8))
        tensors = {}
        for name, info in json.loads(file.read(header_len)).items():
            dtype = {"F32": torch.float32, "I64": torch.int64}[info["dtype"]]
            start, end = info["data_offsets"]
            file.seek(8 + header_len + start)
            values = torch.frombuffer(bytearray(file.read(end - start)), dtype=dtype)
            tensors[name] = values.view(info["shape"]).clone()
        return tensors


def compute_loss(weights, batch, head_dim):
    is_gpt = "model.positions" in weights
    tokens, targets = batch[:, :-1], batch[:, 1:]
    frequencies = 10_000 ** -(torch.arange(0, head_dim, 2) / head_dim)
    angles = torch.outer(torch.arange(tokens.shape[1]), frequencies)
    cos, sin = angles.cos(), angles.sin()

    def apply_linear(name, hidden):
        return F.linear(hidden, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def apply_norm(name, hidden):
        weight = weights[f"{name}.weight"]
        if is_gpt:
            return F.layer_norm(hidden, weight.shape, weight, weights[f"{name}.bias"], EPS)
        return F.rms_norm(hidden, weight.shape, weight, EPS)

    def apply_rope(heads):
        low, high = heads.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def apply_attention(name, hidden):
        query, key, value = (
            apply_linear(f"{name}.{role}_proj", hidden).unflatten(2, (-1, head_dim)).transpose(1, 2)
            for role in "qkv"
        )
        if not is_gpt:
            query, key = apply_rope(query), apply_rope(key)
        heads = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=not is_gpt)
        return apply_linear(f"{name}.o_proj", heads.transpose(1, 2).flatten(2))

    def apply_mlp(name, hidden):
        up = apply_linear(f"{name}.up_proj", hidden)
        if is_gpt:
            return apply_linear(f"{name}.down_proj", F.gelu(up, approximate="tanh"))
        return apply_linear(f"{name}.down_proj", F.silu(apply_linear(f"{name}.gate_proj", hidden)) * up)

    hidden = F.embedding(tokens, weights["model.embed_tokens.weight"])
    if is_gpt:
        hidden = hidden + weights["model.positions"]
    for index in range(sum(name.endswith("q_proj.weight") for name in weights)):
        layer = f"model.layers.{index}"
        hidden = hidden + apply_attention(f"{layer}.self_attn", apply_norm(f"{layer}.input_layernorm", hidden))
        hidden = hidden + apply_mlp(f"{layer}.mlp", apply_norm(f"{layer}.post_attention_layernorm", hidden))
    logits = apply_linear("lm_head", apply_norm("model.norm", hidden))
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main():
    # The first optimizer imports more of torch.
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)], fused=True).step()
    import_rss_mib = read_status_mib("VmRSS")
    weights = load_tensors(sys.argv[1])
    batches = weights.pop("batches")
    optimizer = torch.optim.AdamW([x.requires_grad_() for x in weights.values()], LEARNING_RATE, fused=True)
    step_times_ms, output_bits = [], []
    for batch in batches:
        start = time.perf_counter()
        loss = compute_loss(weights, batch, int(sys.argv[2]))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step_times_ms.append((time.perf_counter() - start) * 1e3)
        output_bits.append(loss.detach().view(torch.int32).item())
    summary = {
        "results": [],
        "output_bits": output_bits,
        "first_step_ms": step_times_ms[0],
        "step_ms": sum(step_times_ms[1:]) / len(step_times_ms[1:]),
        "peak_rss_mib": read_status_mib("VmHWM") - import_rss_mib,
    }
    print(json.dumps(summary))


main()

"""Tiny models as integer releases. Each packer edits tensors and a config, for tiny_models.rewrite."""

import re

import numpy as np
import torch
from compressed_tensors.compressors.pack_quantized import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def projections(tensors: dict) -> list[str]:
    return [name.removesuffix("weight") for name in tensors if re.search(r"layers\..*_proj\.weight$", name)]


def round_to_grid(weight: torch.Tensor, bits: int, group: int, symmetric: bool, scale_type: torch.dtype):
    """Codes [rows, groups, group], and scales and zeros [rows, groups]. A weight is scale * (code - zero)."""
    groups, top = weight.float().reshape(len(weight), -1, group), 2**bits - 1
    low, high = (-groups.abs().amax(-1), groups.abs().amax(-1)) if symmetric else (groups.amin(-1), groups.amax(-1))
    scales = ((high - low) / top).to(scale_type)
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(1, top)
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, top)
    return codes.int(), scales, zeros.int()


def grid_values(codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    return ((codes - zeros[..., None]) * scales.float()[..., None]).flatten(1)


def pack_rows(numbers: torch.Tensor, bits: int) -> torch.Tensor:
    """Each row as one stream of bits, lowest first."""
    stream = (numbers.contiguous().numpy()[..., None] >> np.arange(bits) & 1).reshape(len(numbers), -1)
    return torch.tensor(np.packbits(stream.astype(np.uint8), axis=1, bitorder="little").view(np.int32))


def gptq(values: dict, bits=4, group=32, symmetric=True, reordered=False, version="gptq"):
    """`values` receives the weights that the codes stand for."""

    def pack(tensors, config):
        for path in projections(tensors):
            weight = tensors.pop(path + "weight")
            width = weight.shape[1]
            order = (
                torch.randperm(width, generator=torch.Generator().manual_seed(0)) if reordered else torch.arange(width)
            )
            size = width if group < 0 else group
            codes, scales, zeros = round_to_grid(weight[:, order], bits, size, symmetric, torch.float16)
            values[path + "weight"] = grid_values(codes, scales, zeros)[:, order.argsort()].contiguous()
            tensors[path + "qweight"] = pack_rows(codes.flatten(1)[:, order.argsort()], bits).T.contiguous()
            tensors[path + "qzeros"] = pack_rows(zeros.T - int(version == "gptq"), bits)
            tensors[path + "scales"] = scales.T.contiguous()
            tensors[path + "g_idx"] = (order.argsort() // size).int()
        settings = {"bits": bits, "group_size": group, "sym": symmetric, "desc_act": reordered}
        config["quantization_config"] = settings | {"quant_method": "gptq", "checkpoint_format": version}

    return pack


def awq(values: dict, group=64):
    def interleave(numbers):
        return pack_rows(numbers.reshape(len(numbers), -1, 8)[..., AWQ_ORDER].flatten(1), 4)

    def pack(tensors, config):
        for path in projections(tensors):
            codes, scales, zeros = round_to_grid(tensors.pop(path + "weight"), 4, group, False, torch.float16)
            values[path + "weight"] = grid_values(codes, scales, zeros)
            tensors[path + "qweight"] = interleave(codes.flatten(1).T)
            tensors[path + "qzeros"] = interleave(zeros.T)
            tensors[path + "scales"] = scales.T.contiguous()
        settings = {"bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
        config["quantization_config"] = settings | {"quant_method": "awq"}

    return pack


def compressed_tensors(values: dict, bits=4, group=32, symmetric=True, scale_type=torch.bfloat16, packed_zeros=True):
    """Packed, and unpacked again for `values`, by the format's own library."""
    layout = {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    scheme = QuantizationScheme(
        targets=["Linear"], weights=QuantizationArgs(num_bits=bits, symmetric=symmetric, **layout)
    )

    def pack(tensors, config):
        for path in projections(tensors):
            weight = tensors.pop(path + "weight").float()
            _, scales, zeros = round_to_grid(
                weight, bits, group if group > 0 else weight.shape[1], symmetric, scale_type
            )
            parts = {"weight_scale": scales.float(), "weight_zero_point": (zeros - 2 ** (bits - 1)).to(torch.int8)}
            packed = PackedQuantizationCompressor.compress(parts | {"weight": weight}, scheme)
            values[path + "weight"] = PackedQuantizationCompressor.decompress(packed, scheme)["weight"]
            packed |= {} if packed_zeros else parts
            tensors |= {
                path + part: tensor.contiguous() for part, tensor in (packed | {"weight_scale": scales}).items()
            }
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": scheme.model_dump(mode="json")},
            "ignore": ["lm_head"],
        }

    return pack

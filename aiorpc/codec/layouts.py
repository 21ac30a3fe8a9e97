"""Tensors that are not dense, as dense parts."""

from __future__ import annotations

import functools
import math
import warnings

from aiorpc.codec.specs import Spec
from aiorpc.lazy import torch, torch_private
from aiorpc.v1 import payload_pb2 as pb

_COMPRESSED = {
    "sparse_csr": pb.FORM_SPARSE_CSR,
    "sparse_csc": pb.FORM_SPARSE_CSC,
    "sparse_bsr": pb.FORM_SPARSE_BSR,
    "sparse_bsc": pb.FORM_SPARSE_BSC,
}
_LAYOUTS = {form: layout for layout, form in _COMPRESSED.items()}
_ELEMENTS_IN_A_BYTE = {"torch.quint4x2": 2, "torch.quint2x4": 4}


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def take_apart(tensor: torch.Tensor) -> tuple[pb.TensorSpec, list[torch.Tensor]]:
    _ignore_notices()
    tensor = tensor.detach()
    spec = pb.TensorSpec(dtype=torch_private.DTYPE_NAMES[tensor.dtype])
    if tensor.is_nested:
        spec.form = pb.FORM_NESTED
        return spec, list(tensor.unbind())
    spec.shape.extend(tensor.shape)
    if tensor.is_meta:
        if tensor.layout is not torch.strided:
            raise TypeError(f"a meta tensor with layout {tensor.layout} cannot be sent")
        spec.form = pb.FORM_META
        spec.strides.extend(tensor.stride())
        return spec, []
    if tensor.is_quantized:
        spec.form = pb.FORM_QUANTIZED
        return spec, _quantized_parts(tensor, spec)
    if tensor.is_mkldnn:
        spec.form = pb.FORM_MKLDNN
        return spec, [tensor.to_dense()]
    if tensor.is_sparse:
        spec.form = pb.FORM_SPARSE_COO
        spec.coalesced = tensor.is_coalesced()
        return spec, torch_private.coo_parts(tensor)
    spec.form = _COMPRESSED[str(tensor.layout).removeprefix("torch.")]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return spec, [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return spec, [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def _quantized_parts(tensor: torch.Tensor, spec: pb.TensorSpec) -> list[torch.Tensor]:
    if str(tensor.dtype) in _ELEMENTS_IN_A_BYTE:
        if not tensor.is_contiguous() or tensor.storage_offset():
            raise TypeError(f"a view of a {tensor.dtype} tensor cannot be sent")
        data = torch_private.storage_bytes(tensor)[: _quantized_bytes(tensor.dtype, tuple(tensor.shape))]
    else:
        data = tensor.int_repr().contiguous().reshape(-1).view(torch.uint8)
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return [
            data,
            torch.tensor(tensor.q_scale(), dtype=torch.float64, device="cpu"),
            torch.tensor(tensor.q_zero_point(), device="cpu"),
        ]
    spec.axis = tensor.q_per_channel_axis()
    return [data, tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]


def _quantized_bytes(dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    """torch starts each row of a sub-byte tensor on a new byte."""
    *outer, row = shape or (1,)
    return math.prod(outer) * -(-row // _ELEMENTS_IN_A_BYTE.get(str(dtype), 1)) * dtype.itemsize


def put_together(spec: Spec, parts: list[torch.Tensor]) -> torch.Tensor:
    """Raises if the parts do not make a valid tensor. They must be private, or they could change later."""
    _ignore_notices()
    tensor = _build(spec, parts)
    if tensor.dtype != spec.dtype or (not tensor.is_nested and tensor.shape != spec.shape):
        raise ValueError("a tensor's parts do not match its dtype and shape")
    return tensor if spec.device is None else tensor.to(spec.device)


def _build(spec: Spec, parts: list[torch.Tensor]) -> torch.Tensor:
    row = spec.form
    assert row is not None
    if row.form == pb.FORM_SPARSE_COO:
        indices, values = parts
        _require_dtype(indices, torch.int64)
        coalesced = row.coalesced or None
        return torch.sparse_coo_tensor(
            indices, values, spec.shape, is_coalesced=coalesced, device="cpu", check_invariants=True
        )
    if row.form in _LAYOUTS:
        return _compressed(parts, spec.shape, getattr(torch, _LAYOUTS[row.form]))
    if row.form == pb.FORM_QUANTIZED:
        data, scales, zero_points = parts
        axis = row.axis if row.HasField("axis") else None
        _require_dtype(data, torch.uint8)
        _require_dtype(scales, torch.float32, torch.float64)
        _require_dtype(zero_points, torch.int32, torch.int64, torch.float32, torch.float64)
        channels = () if axis is None else (spec.shape[axis],)
        if data.shape != (_quantized_bytes(spec.dtype, spec.shape),):
            raise ValueError("a quantized tensor's data does not match its shape")
        if scales.shape != channels or zero_points.shape != channels:
            raise ValueError("a quantized tensor's scales do not match its shape")
        return torch_private.make_quantized(
            data, scales, zero_points, axis, size=spec.shape, dtype=spec.dtype, device="cpu"
        )
    if row.form == pb.FORM_META and not parts:
        return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device="meta")
    if row.form == pb.FORM_NESTED:
        for part in parts:
            _require_dtype(part, spec.dtype)
        return torch.nested.nested_tensor(parts, dtype=spec.dtype, device="cpu")
    if row.form == pb.FORM_MKLDNN:
        (dense,) = parts
        return dense.to_mkldnn()
    raise ValueError(f"unknown tensor form {row.form}")


def _compressed(parts: list[torch.Tensor], shape: tuple[int, ...], layout: torch.layout) -> torch.Tensor:
    compressed, plain, values = parts
    _require_dtype(compressed, torch.int32, torch.int64)
    _require_dtype(plain, compressed.dtype)
    # torch walks the rows while it checks them, so it must not be shown one that ends out of bounds.
    if compressed.numel() and (compressed.min() < 0 or compressed.max() > plain.shape[-1]):
        raise ValueError("compressed indices point outside the tensor")
    if plain.numel() and compressed.shape[-1] < 2:  # With no row to walk, it would check nothing.
        raise ValueError("a sparse tensor has elements, but no row or column to hold them")
    build = functools.partial(
        torch.sparse_compressed_tensor, values=values, size=shape, layout=layout, device="cpu"
    )
    try:
        return build(compressed, plain, check_invariants=True)
    except RuntimeError:
        if not plain.numel() or not compressed.numel():
            raise
    # The check wants each row sorted, though torch's own matrix product does not leave them so.
    build(compressed, _sorted_within_rows(compressed, plain), check_invariants=True)
    return build(compressed, plain, check_invariants=False)


def _sorted_within_rows(compressed: torch.Tensor, plain: torch.Tensor) -> torch.Tensor:
    by_index, positions = plain.sort()
    rows = torch.searchsorted(compressed, positions.to(compressed.dtype), right=True)
    return by_index.gather(-1, rows.argsort(stable=True))


def _require_dtype(part: torch.Tensor, *dtypes: torch.dtype) -> None:
    if part.dtype not in dtypes:
        raise ValueError(f"a tensor's part has dtype {part.dtype}")


@functools.cache
def _ignore_notices() -> None:
    """Hides torch's notices that a layout or dtype is in beta or deprecated. The sender has had them.

    The filter is for good, because `catch_warnings` is not safe on threads.
    """
    warnings.filterwarnings("ignore", category=UserWarning, module=r"aiorpc\.(codec\.layouts|_torch)$")

"""Batch norm over a batch that is spread across processes, on any device."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.nn.modules.lazy import LazyModuleMixin

from aiorpc import _torch
from aiorpc._torch.distributed import BatchNormBase
from aiorpc.nn.collectives import abortable


class SyncBatchNorm(BatchNormBase):
    """`torch.nn.SyncBatchNorm` that also works on the CPU.

    Outputs, gradients and running statistics are those of `BatchNorm` on all the processes' inputs at once,
    whatever their sizes. `DataParallel` supplies the process group. Elsewhere it is `process_group`, or else
    the default group; with neither, this is an ordinary batch norm.
    """

    # The input only fills in for an empty shard, and is no part of the batch.
    _is_padding = False

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        newer = {} if bias else {"bias": False}  # An older torch has no such argument.
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, **newer)
        self.process_group = process_group

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "process_group": None, "_is_padding": False}

    @classmethod
    def convert_sync_batchnorm(
        cls, module: torch.nn.Module, process_group: dist.ProcessGroup | None = None
    ) -> torch.nn.Module:
        """Replaces the batch-norm layers in `module`, keeping their tensors. Use the module it returns."""
        return convert(module, BatchNormBase, process_group)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        group = self.process_group
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        uses_batch = self.training or self.running_mean is None
        if not uses_batch or group is None or group.size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        if input.shape[1] != self.num_features:
            raise ValueError(f"expected {self.num_features} channels, got input of size {input.shape}")
        with torch.no_grad():
            count, mean, variance = _moments(input[:0] if self._is_padding else input, group)
            if count == 1:
                raise ValueError("Expected more than 1 value per channel in the whole batch when training")
            if self.training and self.track_running_stats:
                self._track(count, mean, variance)
        share = 0.0 if self._is_padding else 1 / max(count, 1)
        _pins = _torch.pin_accumulators((input, self.weight, self.bias))
        return _Normalize.apply(input, self.weight, self.bias, mean, variance, self.eps, share, group)

    def _track(self, count: int, mean: torch.Tensor, variance: torch.Tensor) -> None:
        if self.num_batches_tracked is None or self.running_mean is None or self.running_var is None:
            return
        self.num_batches_tracked += 1
        if count:
            weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            # Through `data`: batch norm's own updates do not invalidate the graphs of earlier calls either.
            self.running_mean.data.lerp_(mean.to(self.running_mean), weight)
            self.running_var.data.lerp_((variance * (count / (count - 1))).to(self.running_var), weight)

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")


def convert(root: torch.nn.Module, kind: type, group: dist.ProcessGroup | None = None) -> torch.nn.Module:
    """Replaces the layers of class `kind`. A layer that appears in several places stays one layer."""
    twins = {layer: _twin(layer, group) for layer in root.modules() if isinstance(layer, kind)}
    for path, layer in list(root.named_modules(remove_duplicate=False)):
        if path and layer in twins:
            root.set_submodule(path, twins[layer])
    return twins.get(root, root)


def _twin(layer: Any, group: dist.ProcessGroup | None) -> SyncBatchNorm:
    if isinstance(layer, SyncBatchNorm):
        layer.process_group = group
        return layer
    if isinstance(layer, LazyModuleMixin):
        raise ValueError("a lazy batch norm has no size yet; run a batch through the model first")
    if type(layer).forward not in (BatchNormBase.forward, torch.nn.SyncBatchNorm.forward):
        raise TypeError(
            f"cannot convert {type(layer).__name__}, which has a forward of its own; "
            "derive it from aiorpc.nn.SyncBatchNorm"
        )
    twin = SyncBatchNorm(
        layer.num_features, layer.eps, layer.momentum, layer.affine, layer.track_running_stats, group
    )
    for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
        setattr(twin, name, getattr(layer, name))
    return twin.train(layer.training)


def _all_but_channels(tensor: torch.Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _moments(input: torch.Tensor, group: dist.ProcessGroup) -> tuple[int, torch.Tensor, torch.Tensor]:
    """For each channel of the whole batch: the number of values, their mean and their biased variance."""
    precise = torch.promote_types(input.dtype, torch.float32)
    channels = input.shape[1]
    ours = input.new_zeros(3, channels, dtype=torch.float64)
    if input.numel():
        ours[0] = input.numel() // channels
        ours[1], ours[2] = torch.batch_norm_update_stats(input.to(precise), None, None, 0.0)
    parts = [torch.empty_like(ours) for _ in range(group.size())]
    dist.all_gather(parts, ours, group=group)
    counts, means, variances = torch.stack(parts, dim=1)
    total = counts[:, 0].sum().item()
    abortable.check_not_aborted(group)  # Or the running statistics would take in what the memory held.
    count = int(total)
    shares = counts / max(count, 1)
    mean = (shares * means).sum(0)
    # From the shards' own variances: a sum of squares loses the variance of values that are far from zero.
    variance = (shares * (variances + (means - mean) ** 2)).sum(0)
    return count, mean.to(precise), variance.to(precise)


class _Normalize(torch.autograd.Function):
    """`share` is how much each value here counts in the moments."""

    @staticmethod
    def forward(
        ctx: Any,
        input: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        mean: torch.Tensor,
        variance: torch.Tensor,
        eps: float,
        share: float,
        group: dist.ProcessGroup,
    ) -> torch.Tensor:
        ctx.save_for_backward(input, weight, mean, (variance + eps).rsqrt())
        ctx.share, ctx.group = share, group
        weight, bias = (None if each is None else each.to(mean.dtype) for each in (weight, bias))
        return functional.batch_norm(input, mean, variance, weight, bias, training=False, eps=eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        input, weight, mean, inverse_std = ctx.saved_tensors
        wants_input, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        dims, by_channel = _all_but_channels(input), [-1] + [1] * (input.dim() - 2)
        grad = grad.to(mean.dtype)
        normalized = (input - mean.view(by_channel)).mul_(inverse_std.view(by_channel))
        # These cover this shard only, like the gradients of any other layer's parameters.
        grad_bias, grad_weight = grad.sum(dims), (grad * normalized).sum(dims)
        grad_input = None
        if wants_input:
            sums = torch.stack([grad_bias, grad_weight])
            dist.all_reduce(sums, group=ctx.group)
            offset, slope = (each.view(by_channel) for each in sums * ctx.share)
            scale = inverse_std if weight is None else inverse_std * weight
            grad_input = torch.addcmul(grad - offset, normalized, slope, value=-1)
            grad_input *= scale.view(by_channel)
        grads = grad_input, grad_weight if wants_weight else None, grad_bias if wants_bias else None
        return *grads, None, None, None, None, None


def set_padding(layer: SyncBatchNorm, is_padding: bool) -> None:
    """Whether its input only keeps a replica in step, and must not count."""
    layer._is_padding = is_padding

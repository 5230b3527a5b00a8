"""The operators of torch's SyncBatchNorm, which have no CPU kernels."""

import torch


def install():
    for operator in (stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt):
        setattr(torch, f"batch_norm_{operator.__name__}", operator)


def by_sample(values):
    """With the channels last, in at least float32."""
    return values.movedim(1, -1).to(torch.promote_types(values.dtype, torch.float32))


def total(values):
    return values.flatten(0, -2).sum(0)


def stats(input, eps):
    variance, mean = torch.var_mean(by_sample(input).flatten(0, -2), 0, correction=0)
    return mean, (variance + eps).rsqrt()


def gather_stats_with_counts(input, means, invstds, running_mean, running_var, momentum, eps, counts):
    shares = (counts / counts.sum())[:, None]
    mean = total(shares * means)
    variance = total(shares * (invstds**-2 - eps + (means - mean) ** 2))
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean), momentum)
        running_var.lerp_((variance * counts.sum() / (counts.sum() - 1)).to(running_var), momentum)
    return mean, (variance + eps).rsqrt()


def elemt(input, weight, bias, mean, invstd, eps):
    output = (by_sample(input) - mean) * invstd * (1 if weight is None else weight) + (0 if bias is None else bias)
    return output.movedim(-1, 1).to(input.dtype)


def backward_reduce(grad, input, mean, invstd, weight, *wanted):
    grad = by_sample(grad)
    product = total(grad * (by_sample(input) - mean))
    return total(grad), product, product * invstd, total(grad)


def backward_elemt(grad, input, mean, invstd, weight, grad_sum, product_sum, counts):
    shared = (grad_sum + (by_sample(input) - mean) * invstd**2 * product_sum) / counts.sum()
    return ((by_sample(grad) - shared) * invstd * (1 if weight is None else weight)).movedim(-1, 1).to(input.dtype)

"""What the package assumes of torch's private names."""

import ast
import inspect
import runpy

import pytest
import torch

from lightning_sharedemb.base import torch_compat


def test_only_private_names_that_torch_may_lack_are_used_without_a_check():
    nodes = ast.walk(ast.parse(inspect.getsource(torch_compat)))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    private = {name for name in used if name.startswith("_") and not name.endswith("__")}
    assert private == {"_metadata", "_opt_called", "_step_supports_amp_scaling"}


def test_missing_names_of_torch_are_named_in_one_error(monkeypatch):
    monkeypatch.delattr(torch, "_foreach_copy_")
    monkeypatch.delattr(torch.utils._pytree, "tree_map_only")
    monkeypatch.delattr(torch.GradScaler, "_unscale_grads_")
    names = "torch._foreach_copy_, torch.utils._pytree.tree_map_only, GradScaler._unscale_grads_"
    with pytest.raises(ImportError, match=f"{names}.*install 'torch>="):
        runpy.run_path(torch_compat.__file__)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (torch.GradScaler._unscale_grads_, "self optimizer inv_scale found_inf allow_fp16"),
        (torch.nn.Module._save_to_state_dict, "self destination prefix keep_vars"),
        (
            torch.nn.Module._load_from_state_dict,
            "self state_dict prefix local_metadata strict missing_keys unexpected_keys error_msgs",
        ),
        (
            torch.nn.modules._functions.SyncBatchNorm.forward,
            "self input weight bias running_mean running_var eps momentum",
        ),
    ],
)
def test_the_methods_of_torch_that_we_override_keep_their_arguments(function, arguments):
    assert " ".join(inspect.signature(function).parameters).startswith(arguments)


def test_torchs_private_helpers_do_what_we_use_them_for():
    tensors = [torch.arange(6.0).view(2, 3).T, torch.ones(())]
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    copies, before = [torch.zeros(3, 2), torch.zeros(())], torch_compat.version(flat)
    torch_compat.copy_all(copies, torch_compat.unflatten(flat.add_(1), tensors))
    torch.testing.assert_close(copies, [tensor + 1 for tensor in tensors])
    assert torch_compat.version(flat) == before + 1
    sparse = torch.sparse_coo_tensor([[2, 0]], [5.0, 6.0], (3,), check_invariants=True)
    assert [part.tolist() for part in torch_compat.sparse_parts(sparse)] == [[[2, 0]], [5, 6]]
    weight = torch.ones(1, requires_grad=True)
    assert torch_compat.gradient_hooks(weight) == 0 and not torch_compat.inside_ddp_forward()
    weight.register_hook(print)
    assert torch_compat.gradient_hooks(weight) == 1 and torch_compat.accumulation_hooks(weight) == 0
    weight.register_post_accumulate_grad_hook(print)
    assert torch_compat.gradient_hooks(weight) == 2 and torch_compat.accumulation_hooks(weight) == 1
    assert torch_compat.memory_holds_values(weight)
    assert torch.optim.Adam([weight], fused=True)._step_supports_amp_scaling

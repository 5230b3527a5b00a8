"""The private and deprecated names of torch that the package needs, which are checked when it is imported."""

import torch

from lightning_sharedemb.base.required import missing_from_module, missing_from_object, refuse_missing

TESTED = "torch>=2.11,<2.17"
OF_TORCH = (
    "GradScaler._unscale_grads_",
    "Tensor._backward_hooks",
    "Tensor._indices",
    "Tensor._is_zerotensor",
    "Tensor._make_subclass",
    "Tensor._make_wrapper_subclass",
    "Tensor._post_accumulate_grad_hooks",
    "Tensor._values",
    "Tensor._version",
    "_C.DisableTorchFunctionSubclass",
    "_C._are_functorch_transforms_active",
    "_C._current_graph_task_id",
    "_C._disabled_torch_function_impl",
    "_C._has_storage",
    "_C._is_cow_tensor",
    "_C._len_torch_dispatch_stack",
    "_C._will_engine_execute_node",
    "_foreach_copy_",
    "_functorch.pyfunctorch.temporarily_clear_interpreter_stack",
    "_has_compatible_shallow_copy_type",
    "_lazy_clone",
    "_ops.OpOverload",
    "_subclasses.fake_tensor.DataDependentOutputException",
    "_subclasses.fake_tensor.is_fake",
    "_utils._unflatten_dense_tensors",
    "autograd.Variable._execution_engine.queue_callback",
    "autograd._profiler_enabled",
    "autograd.forward_ad._current_level",
    "distributed.distributed_c10d._world.pg_map",
    "jit.ScriptModule",
    "jit.is_tracing",
    "nested._internal.nested_tensor.NestedTensor",
    "nn.Module._load_from_state_dict",
    "nn.Module._save_to_state_dict",
    "nn.RNNBase._apply",
    "nn.functional._verify_batch_size",
    "nn.init._calculate_fan_in_and_fan_out",
    "nn.modules._functions.SyncBatchNorm",
    "nn.modules.batchnorm._BatchNorm",
    "nn.parallel.DistributedDataParallel._get_active_ddp_module",
    "optim.optimizer._global_optimizer_post_hooks",
    "optim.optimizer._global_optimizer_pre_hooks",
    "utils._python_dispatch.TorchDispatchMode",
    "utils._pytree.tree_leaves",
    "utils._pytree.tree_map_only",
)
OF_OPERATORS = ("_unsafe_view.default._schema",)
OF_A_MODULE = (
    "_backward_hooks",
    "_backward_pre_hooks",
    "_buffers",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_modules",
    "_non_persistent_buffers_set",
    "_parameters",
)
OF_AN_OPTIMIZER = ("_optimizer_step_post_hooks", "_optimizer_step_pre_hooks")


def check() -> None:
    optimizer = torch.optim.Optimizer([torch.empty(0, device="cpu")], {})
    missing = [
        *missing_from_module(torch, OF_TORCH),
        *missing_from_object(torch.ops.aten, "torch.ops.aten", OF_OPERATORS),
        *missing_from_object(torch.nn.Module(), "Module", OF_A_MODULE),
        *missing_from_object(optimizer, "Optimizer", OF_AN_OPTIMIZER),
    ]
    refuse_missing(torch, missing, TESTED)

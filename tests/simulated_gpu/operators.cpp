// Operators on CUDA tensors. Each runs torch's CPU kernel on the same memory, after the checks that CUDA would make.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include <set>

#include "runtime.h"

namespace simulated {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;

Tensor same_layout(const Tensor& like, c10::Storage storage) {
  c10::DispatchKeySet keys(storage.device().is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  if (like._is_zerotensor()) keys = keys.add(DispatchKey::ZeroTensor);
  Tensor made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  made._set_conj(like.is_conj());
  made._set_neg(like.is_neg());
  return made;
}

at::SparseTensorImpl* sparse(const Tensor& tensor) {
  return static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

// The arguments of one call as CPU tensors, and the way back for its results.
class Crossing {
 public:
  explicit Crossing(c10::Device device) : device_(device) {}

  IValue to_host(const IValue& value) {
    if (value.isDevice() && value.toDevice().is_cuda()) return c10::Device(c10::kCPU);
    if (value.isStorage()) return to_host(value.toStorage());
    return each_tensor(value, [&](const Tensor& tensor) { return tensor.is_cuda() ? to_host(tensor) : tensor; });
  }

  IValue to_device(const IValue& value) {
    return each_tensor(value, [&](const Tensor& tensor) { return to_device(tensor); });
  }

  // The kernel may have resized its outputs, or given them other memory.
  void write_back(const Tensor& tensor) {
    for (auto [original, host] : tensors_) {
      if (original.is_same(tensor)) follow(original, host);
    }
  }

  template <typename Function>
  static IValue each_tensor(const IValue& value, Function function) {
    if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
    if (!value.isList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const IValue& item : value.toListRef()) list.push_back(each_tensor(item, function));
    return list;
  }

 private:
  c10::Storage to_host(const c10::Storage& storage) {
    for (auto& [original, host] : storages_) {
      if (original.is_alias_of(storage)) return host;
    }
    auto release = [](void* context) { delete static_cast<c10::Storage*>(context); };
    void* data = storage.data() ? storage.mutable_data() : nullptr;  // A tensor without memory can still be viewed.
    c10::DataPtr memory(data, new c10::Storage(storage), release, c10::kCPU);
    c10::Storage host({}, storage.nbytes(), std::move(memory), c10::GetDefaultCPUAllocator(), true);
    storages_.emplace_back(storage, host);
    return host;
  }

  c10::Storage to_device(const c10::Storage& host) {
    auto known =
        std::find_if(storages_.begin(), storages_.end(), [&](auto& each) { return each.second.is_alias_of(host); });
    c10::Storage storage;
    if (known != storages_.end()) {
      storage = known->first;
    } else {
      storage = c10::Storage({}, 0, adopt({nullptr, c10::kCPU}, 0, device_), device_allocator(), true);
      storages_.emplace_back(storage, host);
    }
    if (storage.data() != host.data()) {
      auto release = [](void* context) { delete static_cast<c10::Storage*>(context); };
      c10::DataPtr memory(host.mutable_data(), new c10::Storage(host), release, c10::kCPU);
      storage.set_data_ptr_noswap(adopt(std::move(memory), host.nbytes(), storage.device()));
      storage.set_nbytes(host.nbytes());
    }
    return storage;
  }

  Tensor to_host(const Tensor& tensor) {
    for (auto& [original, host] : tensors_) {
      if (original.is_same(tensor)) return host;
    }
    Tensor host;
    if (tensor.is_sparse()) {
      host = at::detail::make_tensor<at::SparseTensorImpl>(c10::DispatchKeySet(DispatchKey::SparseCPU), tensor.dtype());
      set_parts(host, tensor, to_host(sparse(tensor)->indices()), to_host(sparse(tensor)->values()));
    } else {
      host = same_layout(tensor, to_host(tensor.storage()));
    }
    tensors_.emplace_back(tensor, host);
    return host;
  }

  Tensor to_device(const Tensor& host) {
    for (auto [original, known] : tensors_) {
      if (known.is_same(host)) return original;
    }
    if (!host.is_sparse()) return same_layout(host, to_device(host.storage()));
    c10::DeviceGuard guard(device_);
    Tensor made =
        at::detail::make_tensor<at::SparseTensorImpl>(c10::DispatchKeySet(DispatchKey::SparseCUDA), host.dtype());
    follow(made, host);
    return made;
  }

  void follow(const Tensor& tensor, const Tensor& host) {
    if (host.is_sparse()) {
      auto part = [&](const Tensor& each) { return same_layout(each, to_device(each.storage())); };
      set_parts(tensor, host, part(sparse(host)->indices()), part(sparse(host)->values()));
      return;
    }
    c10::Storage storage = to_device(host.storage());
    bool is_same = tensor.storage().is_alias_of(storage) && tensor.storage_offset() == host.storage_offset() &&
                   tensor.sizes() == host.sizes() && tensor.strides() == host.strides();
    if (is_same) return;
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
  }

  static void set_parts(const Tensor& tensor, const Tensor& like, const Tensor& indices, const Tensor& values) {
    sparse(tensor)->raw_resize_(sparse(like)->sparse_dim(), sparse(like)->dense_dim(), like.sizes());
    sparse(tensor)->set_indices_and_values_unsafe(indices, values);
    sparse(tensor)->set_coalesced(sparse(like)->coalesced());
  }

  c10::Device device_;
  std::vector<std::pair<Tensor, Tensor>> tensors_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
};

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

bool is_indexing(const std::string& name) {
  return name == "aten::index" || name.find("index_put") != std::string::npos;
}

// Whether CUDA takes a CPU tensor for this argument: indices, and single numbers where it would take a Python number.
bool may_be_on_host(const c10::OperatorHandle& op, const c10::Argument& argument, const Tensor& tensor) {
  static const std::set<std::string> NUMBERS = {"lr", "value", "values", "other", "scalars", "alpha", "weight"};
  if (is_indexing(op.schema().name()) && argument.name() == "indices") return true;
  if (argument.name() == "scalars") return true;
  return tensor.dim() == 0 && !is_written(argument) &&
         (op.hasTag(at::Tag::pointwise) || NUMBERS.count(argument.name()));
}

// Whether the host needs a value from the device, or sends it pageable memory.
bool must_wait(const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments) {
  static const std::set<std::string> OTHERS = {"aten::_coalesce", "aten::_unique", "aten::nonzero", "aten::histc"};
  if (!is_indexing(op.schema().name())) {
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output) ||
           OTHERS.count(op.schema().name());
  }
  bool waits = false;
  Crossing::each_tensor(arguments[1], [&](const Tensor& index) {
    waits |= index.is_cpu() || index.scalar_type() == at::kBool;
    return index;
  });
  return waits;
}

// The one device of a call.
c10::Device device_of(const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments) {
  std::optional<c10::Device> found;
  for (size_t i = 0; i < arguments.size(); i++) {
    const c10::Argument& argument = op.schema().arguments()[i];
    Crossing::each_tensor(arguments[i], [&](const Tensor& tensor) {
      if (tensor.is_cpu() && may_be_on_host(op, argument, tensor)) return tensor;
      TORCH_CHECK(!found || found == tensor.device(), "Expected all tensors to be on the same device, but ",
                  op.schema().name(), " got ", *found, " and, for ", argument.name(), ", ", tensor.device());
      found = tensor.device();
      return tensor;
    });
  }
  for (const IValue& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().has_index()) return argument.toDevice();
  }
  TORCH_CHECK(!found || found->is_cuda(), op.schema().name(), " got a CUDA index for a CPU tensor");
  return found.value_or(c10::Device(c10::kCUDA, current_device()));
}

// Copies are the only operators between devices.
c10::Device prepare_copy(c10::ArrayRef<IValue> arguments) {
  const Tensor& target = arguments[0].toTensor();
  const Tensor& source = arguments[1].toTensor();
  const Tensor& on_host = target.is_cpu() ? target : source;
  if (on_host.is_cpu() && on_host.numel()) {
    bool is_queued = arguments[2].toBool();
    if (!is_queued) {
      synchronize_implicitly();
    } else if (!on_host.is_sparse() && is_pinned(on_host.const_data_ptr())) {
      touch(on_host.const_data_ptr(), target.is_cpu());
    }
  }
  return target.is_cpu() ? source.device() : target.device();
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  size_t first = stack->size() - schema.arguments().size();
  std::vector<IValue> arguments(stack->begin() + first, stack->end());
  bool is_copy = schema.name() == "aten::copy_" || schema.name() == "aten::copy_sparse_to_sparse_";
  c10::Device device = is_copy ? prepare_copy(arguments) : device_of(op, arguments);
  if (must_wait(op, arguments)) synchronize_implicitly();

  auto use = [](const IValue& value, bool writes) {
    Crossing::each_tensor(value, [&](const Tensor& tensor) {
      if (tensor.is_cuda() && tensor.has_storage()) use_on_stream(tensor.storage().data(), writes);
      return tensor;
    });
  };
  bool is_view = schema.hasAnyAliasInfo() && !schema.is_mutable();
  for (size_t i = 0; i < arguments.size() && !is_view; i++) use(arguments[i], is_written(schema.arguments()[i]));

  Crossing crossing(device);
  for (size_t i = 0; i < arguments.size(); i++) {
    const std::string& name = schema.arguments()[i].name();
    if (name == "generator") {
      TORCH_CHECK(arguments[i].isNone(), "Expected a 'cuda' device type for generator but found 'cpu'");
      // A GPU's generator skips ahead at each call, so a fill in blocks draws other numbers than a whole one.
      at::Generator(generator()).get<at::CPUGeneratorImpl>()->random();
      (*stack)[first + i] = generator();
    } else {
      (*stack)[first + i] = crossing.to_host(arguments[i]);
    }
  }
  {
    c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset | c10::python_ks);
    op.callBoxed(stack);
  }
  if (is_copy) launched();

  for (size_t i = 0; i < arguments.size(); i++) {
    if (!is_written(schema.arguments()[i])) continue;
    Crossing::each_tensor(arguments[i], [&](const Tensor& tensor) {
      crossing.write_back(tensor);
      return tensor;
    });
  }
  // A view is an inference tensor only if its base is one.
  std::optional<c10::InferenceMode> mode;
  if (is_view && arguments[0].isTensor()) {
    mode.emplace(arguments[0].toTensor().is_inference());
  }
  for (size_t i = first; i < stack->size(); i++) {
    (*stack)[i] = is_copy ? arguments[0] : crossing.to_device((*stack)[i]);
    if (!is_view) use((*stack)[i], true);
  }
}

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, device_allocator(), c10::DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, device_allocator(), c10::DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

void serve(const char* space, DispatchKey on_device, DispatchKey on_host) {
  auto& dispatcher = c10::Dispatcher::singleton();
  auto& library = *new torch::Library(torch::Library::IMPL, space, on_device, __FILE__, __LINE__);
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    bool is_copy = name.name == "aten::copy_" && name.overload_name.empty() && on_host == DispatchKey::CPU;
    if (name.getNamespace() != space || !(op->hasKernelForDispatchKey(on_host) || is_copy)) continue;
    if (op->hasKernelForDispatchKey(on_device) && name.getNamespace() == "aten") continue;
    library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_host>());
  }
}

}  // namespace
}  // namespace simulated

extern "C" void serve_operators() {
  using namespace simulated;
  c10::SetAllocator(c10::kCUDA, device_allocator());
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("record_stream", [](Tensor& tensor, c10::Stream on) { record_stream(tensor.storage().data(), on.id()); });
  serve("aten", DispatchKey::CUDA, DispatchKey::CPU);
  serve("aten", DispatchKey::SparseCUDA, DispatchKey::SparseCPU);
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;  // The collectives have CUDA kernels already, and torch warns that ours replace them.
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  serve("c10d", DispatchKey::CUDA, DispatchKey::CPU);
}

// Operators. Nearly all run on the CPU, after the checks that a GPU's kernel makes.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/native/CPUFallback.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "sim.h"

namespace sim {

Tensor alias_on_host(const Tensor& tensor) {
  c10::InferenceMode writable_anywhere(false);
  Tensor alias = at::from_blob(
      tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(c10::kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

namespace {

using at::IntArrayRef;
using std::optional;
using Maybe = const optional<Tensor>&;
using Three = std::tuple<Tensor, Tensor, Tensor>;

// The tensor's bytes, once no queued work stands in the way of this access.
Tensor on_host(Maybe tensor, Access access = Access::read) {
  if (!tensor || !tensor->defined() || tensor->is_cpu()) return tensor.value_or(Tensor());
  finish_conflicts(Use(*tensor, access));
  return alias_on_host(*tensor);
}

// Marks the copies that an operator makes to run on the CPU. They are not the program's reads.
struct InKernel {
  InKernel() { ++depth; }
  ~InKernel() { --depth; }
  static inline thread_local int depth = 0;
};

// Checks that an operator's tensors are on one device, and remembers which.
struct SameDevice {
  std::string name;
  optional<c10::Device> device;

  void add(Maybe tensor) {
    if (!tensor || !tensor->defined() || (tensor->is_cpu() && tensor->dim() == 0)) return;
    if (!device) device = tensor->device();
    TORCH_CHECK(
        *device == tensor->device(),
        "Expected all tensors to be on the same device, but found at least two devices, ", *device,
        " and ", tensor->device(), "! (in ", name, ")");
  }
};

// Memory and copies.

Tensor empty(
    IntArrayRef size, optional<at::ScalarType> type, optional<at::Layout>,
    optional<at::Device> device, optional<bool>, optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_generic(size, allocator(), kKeys, c10::dtype_or_default(type), format);
}

Tensor empty_strided(
    IntArrayRef size, IntArrayRef stride, optional<at::ScalarType> type, optional<at::Layout>,
    optional<at::Device> device, optional<bool>) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_strided_generic(
      size, stride, allocator(), kKeys, c10::dtype_or_default(type));
}

const Tensor& resize(const Tensor& tensor, IntArrayRef size, optional<at::MemoryFormat> format) {
  if (tensor.sizes() != size) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    size_t needed = (tensor.numel() + tensor.storage_offset()) * tensor.itemsize();
    if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  }
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  // As on CUDA, a blocking copy to or from the CPU waits for the stream.
  if (!InKernel::depth && !non_blocking && (from.is_cpu() || to.is_cpu())) finish(stream_tasks());
  on_host(to, Access::write).copy_(on_host(from));
  return to;
}

Tensor copy_from_and_resize(const Tensor& from, const Tensor& to) {
  to.resize_(from.sizes());
  return copy_from(from, to, false);
}

Tensor& set_storage(
    Tensor& tensor, at::Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  stride.data() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  return tensor;
}

Tensor& set_whole_storage(Tensor& tensor, at::Storage storage) {
  return set_storage(tensor, storage, 0, {int64_t(storage.nbytes() / tensor.itemsize())}, {});
}

Tensor& set_tensor(Tensor& tensor, const Tensor& to) {
  return set_storage(tensor, to.storage(), to.storage_offset(), to.sizes(), to.strides());
}

// Operators that the fallback can't serve.

Three on_device(const Three& results, c10::Device device) {
  auto move = [&](const Tensor& result) { return result.defined() ? result.to(device) : result; };
  return {move(std::get<0>(results)), move(std::get<1>(results)), move(std::get<2>(results))};
}

void check_same_device(const char* name, std::initializer_list<optional<Tensor>> tensors) {
  SameDevice same{name};
  for (auto& tensor : tensors) same.add(tensor);
}

// PyTorch sends the convolutions of a device that it doesn't know to operators with no CPU kernel.
Tensor convolution(
    const Tensor& x, const Tensor& weight, Maybe bias, IntArrayRef stride, IntArrayRef padding,
    IntArrayRef dilation, bool transposed, IntArrayRef output_padding, int64_t groups) {
  check_same_device("convolution", {x, weight, bias});
  InKernel inside;
  Tensor y = at::convolution(
      on_host(x), on_host(weight), on_host(bias), stride, padding, dilation, transposed,
      output_padding, groups);
  return y.to(x.device());
}

Three convolution_backward(
    const Tensor& grad, const Tensor& x, const Tensor& weight, IntArrayRef stride,
    IntArrayRef padding, IntArrayRef dilation, bool transposed, IntArrayRef output_padding,
    int64_t groups, std::array<bool, 3> wanted) {
  InKernel inside;
  Three grads = at::convolution_backward(
      on_host(grad), on_host(x), on_host(weight), IntArrayRef{grad.size(1)}, stride, padding,
      dilation, transposed, output_padding, groups, wanted);
  return on_device(grads, x.device());
}

// Its schema doesn't say that it updates the running statistics, so the fallback would lose them.
Three batch_norm(
    const Tensor& x, Maybe weight, Maybe bias, Maybe mean, Maybe variance, bool training,
    double momentum, double eps) {
  check_same_device("batch_norm", {x, weight, bias, mean, variance});
  InKernel inside;
  Three results = at::native_batch_norm(
      on_host(x), on_host(weight), on_host(bias), on_host(mean, Access::write),
      on_host(variance, Access::write), training, momentum, eps);
  return on_device(results, x.device());
}

// Every other operator.

// Whether the host needs the data to know the result or its shape, as in item() and nonzero().
bool reads_on_host(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  if (op.schema().name() != "aten::index")
    return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  return std::ranges::any_of(arguments[1].toListRef(), [](const c10::IValue& index) {
    return index.isTensor() && index.toTensor().defined() && index.toTensor().dtype() == at::kBool;
  });
}

void run_random(const c10::OperatorHandle& op, torch::jit::Stack* stack, c10::Device device) {
  auto& schema = op.schema();
  if (auto position = schema.argumentIndexWithName("generator")) {
    auto& given = torch::jit::peek(*stack, *position, schema.arguments().size());
    auto generator = given.isNone() ? default_generator(device.index()) : given.toGenerator();
    TORCH_CHECK(
        generator.device().type() == device.type(), "Expected a '",
        c10::DeviceTypeName(device.type(), true), "' device type for generator but found '",
        c10::DeviceTypeName(generator.device().type(), true), "'");
    given = draw_from(generator);
    return at::native::cpu_fallback(op, stack);
  }
  // An operator that takes no generator, such as dropout, draws from the CPU's. Lend it ours.
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  auto give_back = c10::make_scope_exit([&, state = cpu.get_state()] { cpu.set_state(state); });
  cpu.set_current_seed(draw_from(default_generator(device.index())).current_seed());
  at::native::cpu_fallback(op, stack);
}

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto arguments = torch::jit::last(stack, op.schema().arguments().size());
  SameDevice same{op.schema().name()};
  for (auto& argument : arguments) {
    if (argument.isTensor()) same.add(argument.toTensor());
    if (argument.isTensorList())
      for (auto& tensor : argument.toTensorVector()) same.add(tensor);
  }
  if (reads_on_host(op, arguments)) finish(stream_tasks());
  InKernel inside;
  if (op.hasTag(at::Tag::nondeterministic_seeded))
    return run_random(op, stack, same.device.value_or(c10::kCPU));
  at::native::cpu_fallback(op, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Storage", set_whole_storage);
  m.impl("set_.source_Tensor", set_tensor);
  m.impl("record_stream", [](Tensor&, at::Stream) {});
  // As between the CPU and CUDA, Module.to() keeps its parameters and swaps their data.
  m.impl("_has_compatible_shallow_copy_type", [](const Tensor& a, const Tensor& b) {
    return !a.is_meta() && !b.is_meta();
  });

  // Views must share their input's memory, which the fallback copies.
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("_reshape_alias", at::native::_reshape_alias);

  m.impl("convolution_overrideable", convolution);
  m.impl("convolution_backward_overrideable", convolution_backward);
  m.impl("native_batch_norm", batch_norm);
}

// Autocast, for the operators that the course's models use.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(mm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(conv2d, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(mse_loss, fp32)
  KERNEL_PRIVATEUSEONE(cross_entropy_loss, fp32)
  KERNEL_PRIVATEUSEONE(layer_norm, fp32)
}

}  // namespace sim

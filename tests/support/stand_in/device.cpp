// Two accelerators, "standin:0" and "standin:1", whose memory is the host's and whose operators are the CPU's.
//
// Like a real device, each has its own autograd thread, refuses tensors of the CPU, and cannot be seen by NumPy.
// Python reaches `stand_in_state` through ctypes.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>

struct State {
  std::atomic<int64_t> like_mps, is_broken, launches, reads, live_bytes, peak_bytes;
};
extern "C" {
State stand_in_state;
}

namespace {

using at::Tensor;
using std::optional;
constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr size_t kHeader = 64;  // keeps the values aligned, and holds the size of the allocation
State& state = stand_in_state;
thread_local c10::DeviceIndex current_index = 0;
thread_local int fallback_depth = 0;  // the copies that a fallback makes are no transfers of the program's

void require_health() {
  TORCH_CHECK(!state.is_broken, "CUDA error: device-side assert triggered (simulated)");
}

struct Allocator : c10::Allocator {
  static void release(void* block) {
    state.live_bytes -= *static_cast<int64_t*>(block);
    std::free(block);
  }
  c10::DataPtr allocate(size_t bytes) override {
    const c10::Device device(kType, current_index);
    if (bytes == 0) return {nullptr, device};
    auto* block = static_cast<char*>(std::aligned_alloc(kHeader, (bytes / kHeader + 2) * kHeader));
    *reinterpret_cast<int64_t*>(block) = bytes;
    state.peak_bytes = std::max<int64_t>(state.peak_bytes, state.live_bytes += bytes);
    return {block + kHeader, block, &release, device};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override { std::memcpy(target, source, bytes); }
} allocator;
REGISTER_ALLOCATOR(kType, &allocator)

struct Guard : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device getDevice() const override { return {kType, current_index}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_index = std::max<int>(device.index(), 0); }
  c10::Device exchangeDevice(c10::Device device) const override {
    const auto before = getDevice();
    setDevice(device);
    return before;
  }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  c10::Stream getStream(c10::Device device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isAvailable() const override { return true; }
  bool isBuilt() const override { return true; }
};
[[maybe_unused]] const bool has_hooks = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

at::ScalarType supported(optional<at::ScalarType> wanted) {
  const auto dtype = c10::dtype_or_default(wanted);
  TORCH_CHECK_TYPE(!state.like_mps || (dtype != at::kDouble && dtype != at::kComplexDouble), "This device has no float64.");
  return dtype;
}

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device> device,
             optional<bool>, optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &allocator, kKeys, supported(dtype), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, optional<at::ScalarType> dtype, optional<at::Layout>,
                     optional<at::Device> device, optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, supported(dtype));
}

// The same memory as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto* data = const_cast<void*>(tensor.const_data_ptr());
  auto alias = at::from_blob(data, tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool) {
  require_health();
  if (fallback_depth == 0) ++(target.is_cpu() ? state.reads : state.launches);
  if (target.numel() > 0) on_host(target).copy_(on_host(source));
  return target;
}

const Tensor& resize(const Tensor& tensor, at::IntArrayRef sizes, optional<at::MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const auto& storage = tensor.storage();
  const size_t bytes = (tensor.numel() + tensor.storage_offset()) * tensor.element_size();
  if (bytes > storage.nbytes()) {
    const c10::DeviceGuard guard(tensor.device());
    auto grown = allocator.allocate(bytes);
    if (storage.nbytes() > 0) std::memcpy(grown.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(grown));
    storage.set_nbytes(bytes);
  }
  return tensor;
}

Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  return copy_from(source, resize(target, source.sizes(), {}), false);
}

at::Scalar item(const Tensor& tensor) {
  require_health();
  state.reads += fallback_depth == 0;
  return on_host(tensor).item();
}

Tensor& set_strided(Tensor& tensor, c10::Storage storage, int64_t offset, at::IntArrayRef sizes, at::IntArrayRef strides) {
  auto* inner = tensor.unsafeGetTensorImpl();
  inner->set_storage_keep_dtype(std::move(storage));
  inner->set_storage_offset(offset);
  strides.data() ? inner->set_sizes_and_strides(sizes, strides) : inner->set_sizes_contiguous(sizes);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage) {
  const int64_t size = storage.nbytes() / tensor.element_size();
  return set_strided(tensor, std::move(storage), 0, {size}, {1});
}

// As on CUDA, only a single value, or the indices of `x[...]`, may be somewhere else than the other arguments.
void require_one_device(const std::string& name, c10::ArrayRef<c10::IValue> arguments) {
  if (name == "aten::index" || name.find("index_put") != std::string::npos) return;
  optional<c10::Device> first;
  for (const auto& argument : arguments) {
    std::vector<Tensor> tensors;
    if (argument.isTensor()) tensors = {argument.toTensor()};
    if (argument.isTensorList()) tensors = argument.toTensorVector();
    for (const auto& tensor : tensors) {
      if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0)) continue;
      TORCH_CHECK(first.value_or(tensor.device()) == tensor.device(), "Expected all tensors to be on the same device, in ", name);
      first = tensor.device();
    }
  }
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  require_health();
  const auto& name = op.schema().name();
  TORCH_CHECK_NOT_IMPLEMENTED(!state.like_mps || name != "aten::take", "This device has no ", name);
  require_one_device(name, torch::jit::last(stack, op.schema().arguments().size()));
  state.launches += fallback_depth == 0;
  struct Nested {
    Nested() { ++fallback_depth; }
    ~Nested() { --fallback_depth; }
  } nested;
  at::native::cpu_fallback(op, stack);
}

// Its schema does not say that it writes to the running statistics, so the fallback would not bring them back.
std::tuple<Tensor, Tensor, Tensor> batch_norm(const Tensor& input, const optional<Tensor>& weight, const optional<Tensor>& bias,
                                              const optional<Tensor>& mean, const optional<Tensor>& variance, bool training,
                                              double momentum, double eps) {
  require_health();
  ++state.launches;
  ++fallback_depth;
  const auto host = [](const optional<Tensor>& tensor) { return tensor && tensor->defined() ? on_host(*tensor) : Tensor(); };
  const auto [output, saved_mean, saved_scale] =
      at::native_batch_norm(on_host(input), host(weight), host(bias), host(mean), host(variance), training, momentum, eps);
  auto result = std::make_tuple(output.to(input.device()), saved_mean.to(input.device()), saved_scale.to(input.device()));
  --fallback_depth;
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("_local_scalar_dense", item);
  library.impl("resize_", resize);
  library.impl("native_batch_norm", batch_norm);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_strided);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  // These have generic forms that would call a vendor's kernel, or round differently.
  for (const auto* name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

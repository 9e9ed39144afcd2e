// Host memory on torch's own MPS and XPU device types and dispatch keys, for a build that has
// neither. It has views and copies, and no arithmetic. As on a Mac, a fallback raises for the rest.

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>

namespace {

using at::Tensor;
using c10::DeviceType;
using std::optional;

Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto options = at::TensorOptions().dtype(tensor.scalar_type());
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
}

Tensor& copy(Tensor& target, const Tensor& source, bool) {
  if (target.numel()) on_host(target).copy_(on_host(source));
  return target;
}

// Torch's own asserts that its tensor is not on MPS.
Tensor as_strided(const Tensor& base, at::IntArrayRef size, at::IntArrayRef stride,
                  optional<int64_t> offset) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(base.storage()), base.key_set(), base.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset.value_or(base.storage_offset()));
  return view;
}

at::Scalar item(const Tensor& tensor) { return on_host(tensor).item(); }

void refuse(const c10::OperatorHandle& op, torch::jit::Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "The operator '", op.schema().operator_name(),
                              "' is not currently implemented for this device.");
}

template <DeviceType type, c10::DispatchKey key>
struct Backend : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, c10::free_cpu, {type, 0}};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    std::memcpy(target, source, bytes);
  }

  static Backend* allocator() {
    static auto* instance = new Backend;
    return instance;
  }

  static at::ScalarType held(optional<at::ScalarType> dtype) {
    TORCH_CHECK_TYPE(type != DeviceType::MPS || dtype != at::kDouble,
                     "the MPS framework doesn't support float64");
    return dtype.value_or(at::kFloat);
  }

  static Tensor empty(at::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>,
                      optional<at::Device>, optional<bool>, optional<at::MemoryFormat> format) {
    return at::detail::empty_generic(size, allocator(), c10::DispatchKeySet(key), held(dtype), format);
  }

  static Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                              optional<at::ScalarType> dtype, optional<at::Layout>,
                              optional<at::Device>, optional<bool>) {
    return at::detail::empty_strided_generic(size, stride, allocator(), c10::DispatchKeySet(key), held(dtype));
  }

  static const Tensor& resize(const Tensor& tensor, at::IntArrayRef size, optional<at::MemoryFormat>) {
    if (tensor.sizes() == size) return tensor;
    auto* impl = tensor.unsafeGetTensorImpl();
    impl->set_sizes_contiguous(size);
    auto* storage = tensor.storage().unsafeGetStorageImpl();
    size_t bytes = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
    if (bytes > storage->nbytes()) {
      auto data = allocator()->allocate(bytes);
      if (storage->nbytes()) std::memcpy(data.get(), storage->data(), storage->nbytes());
      storage->set_data_ptr_noswap(std::move(data));
      storage->set_nbytes(bytes);
    }
    return tensor;
  }

  static void install(torch::Library& m) {
    c10::impl::DeviceGuardImplRegistrar(type, new c10::impl::NoOpDeviceGuardImpl<type>);
    c10::SetAllocator(type, allocator());
    m.impl("empty.memory_format", empty);
    m.impl("empty_strided", empty_strided);
    m.impl("resize_", resize);
    m.impl("copy_", copy);
    m.impl("_local_scalar_dense", item);
    m.impl("as_strided", as_strided);
    m.impl("view", at::native::view);
    m.impl("unfold", at::native::unfold);
    m.impl("_reshape_alias", at::native::_reshape_alias);
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(aten, MPS, m) { Backend<DeviceType::MPS, c10::DispatchKey::MPS>::install(m); }
TORCH_LIBRARY_IMPL(aten, XPU, m) { Backend<DeviceType::XPU, c10::DispatchKey::XPU>::install(m); }
TORCH_LIBRARY_IMPL(_, MPS, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse>()); }

// Secret samples, and NumPy arrays that are wiped when they are freed.
#include <cstdlib>

#include "bindings/bindings.h"
#include "kernels/wipe.h"
#include "runtime/sampling.h"

namespace fheaccel {
namespace {

// A block starts with its size, since NumPy does not vouch for the one that it passes.
constexpr size_t kHeaderBytes = alignof(std::max_align_t);

size_t& size_of(void* data) {
  return *reinterpret_cast<size_t*>(static_cast<char*>(data) - kHeaderBytes);
}

void* allocate_array(void*, size_t bytes) {
  char* block = static_cast<char*>(std::calloc(1, kHeaderBytes + bytes));
  if (!block) return nullptr;
  size_of(block + kHeaderBytes) = bytes;
  return block + kHeaderBytes;
}

void* allocate_zeros(void*, size_t count, size_t size) {
  return allocate_array(nullptr, count * size);
}

void free_array(void*, void* data, size_t) {
  if (!data) return;
  wipe(data, size_of(data));
  std::free(&size_of(data));
}

void* resize_array(void*, void* data, size_t bytes) {
  void* resized = allocate_array(nullptr, bytes);
  if (!resized || !data) return resized;
  std::memcpy(resized, data, std::min(bytes, size_of(data)));
  free_array(nullptr, data, 0);
  return resized;
}

// NumPy's PyDataMem_Handler and PyDataMem_SetHandler (NEP 49), which are part of its stable ABI.
// As for the rest of NumPy, the build then needs none of its headers.
struct MemoryHandler {
  char name[127] = "fheaccel_wiping";
  uint8_t version = 1;
  void* context = nullptr;
  void* (*malloc)(void*, size_t) = allocate_array;
  void* (*calloc)(void*, size_t, size_t) = allocate_zeros;
  void* (*realloc)(void*, void*, size_t) = resize_array;
  void (*free)(void*, void*, size_t) = free_array;
} wiping_handler;
constexpr int kSetHandler = 304;

void wipe_new_arrays() {
  const py::capsule api = py::detail::import_numpy_core_submodule("multiarray").attr("_ARRAY_API");
  const auto set =
      reinterpret_cast<PyObject* (*)(PyObject*)>(api.get_pointer<void*>()[kSetHandler]);
  PyObject* previous = set(py::capsule(&wiping_handler, "mem_handler").ptr());
  if (!previous) throw py::error_already_set();
  Py_DECREF(previous);
}

// Only tests give a seed. A fresh one never reaches Python, which could not wipe it.
template <class Draw>
auto with_seed(const std::optional<Seed>& given, Draw draw) {
  const GilReleased released;
  const FreshSeed fresh;
  return draw(given ? *given : static_cast<const Seed&>(fresh));
}

}  // namespace

void bind_secrets(py::module_& m) {
  using Thresholds = std::vector<uint64_t>;
  m.def("wipe_new_arrays", wipe_new_arrays);
  m.def("sample_small", [](RingPtr ring, const Basis& basis, const std::optional<Seed>& given,
                           const Thresholds& thresholds) {
    return with_seed(given,
                     [&](const Seed& seed) { return sample_small(ring, basis, seed, thresholds); });
  });
  m.def("small_coefficients",
        [](RingPtr ring, const std::optional<Seed>& given, const Thresholds& thresholds) {
          Array<int8_t> coefficients(py::ssize_t{1} << ring->log_n());
          int8_t* out = coefficients.mutable_data();
          with_seed(given, [&](const Seed& seed) { sample_small(ring, seed, thresholds, out); });
          return coefficients;
        });
  m.def("sparse_coefficients", [](Word count, const std::optional<Seed>& given, Word weight) {
    Array<int8_t> coefficients(count);
    int8_t* out = coefficients.mutable_data();
    with_seed(given, [&](const Seed& seed) { sample_sparse(seed, weight, count, out); });
    return coefficients;
  });
  m.def("from_small", [](RingPtr ring, const Basis& basis, const Array<int8_t>& coefficients) {
    if (coefficients.ndim() != 1 || coefficients.size() != py::ssize_t{1} << ring->log_n()) {
      throw py::value_error("an array has the wrong shape");
    }
    const GilReleased released;
    return from_small(ring, basis, coefficients.data());
  });
}

}  // namespace fheaccel

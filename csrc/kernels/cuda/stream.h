// Owners of CUDA's resources, and the stream that carries a back end's work.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <memory>
#include <type_traits>

namespace fheaccel::cuda {

// Throws DeviceFailure.
void check(cudaError_t status);

// Makes a device current and then restores the caller's, which other libraries rely on.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int device_, previous_;
};

template <auto kDestroy>
struct Destroy {
  template <class Handle>
  void operator()(Handle handle) const {
    kDestroy(handle);
  }
};
template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<kDestroy>>;

using DeviceMemory = Owned<std::byte*, cudaFree>;
DeviceMemory allocate_device_memory(size_t bytes);

// Never ordered with the default stream, so other libraries' work does not hold it up.
class Stream {
 public:
  Stream();
  ~Stream();

  operator cudaStream_t() const { return stream_.get(); }

  // Has read `host` when it returns, and waits only if the device is a whole ring behind.
  void upload(void* to, const void* host, size_t bytes);
  void synchronize() const;

 private:
  // Uploads pass through a ring of pinned memory: one from pageable memory may drain the stream.
  static constexpr size_t kSegmentBytes = size_t{2} << 20;
  struct Segment {
    Owned<std::byte*, cudaFreeHost> memory;
    Owned<cudaEvent_t, cudaEventDestroy> drained;
  };

  void next_segment();

  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  std::array<Segment, 4> segments_;
  size_t segment_ = 0, used_ = 0;
};

}  // namespace fheaccel::cuda

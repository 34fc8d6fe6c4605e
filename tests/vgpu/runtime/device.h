// All the state of one GPU, and the wrapper around every entry point of the CUDA API.
#pragma once

#include <functional>
#include <map>

#include "runtime/allocator.h"
#include "runtime/executor.h"
#include "runtime/modules.h"
#include "runtime/streams.h"

// Replaces libcudart's function of the same name. The others fall through to the real library.
#define VGPU_API extern "C" __attribute__((visibility("default")))

namespace vgpu {

constexpr int kDeviceCount = 1;

struct Device {
  Device();

  Allocator memory;
  Executor executor;
  Streams streams;
  std::map<std::pair<const Module*, std::string>, u64> statics;
  std::map<const Kernel*, u32> dynamic_shared_limits;  // where cudaFuncSetAttribute has set one
  cudaError_t sticky = cudaSuccess;
};

// Runs `body` on the calling thread's device, one call at a time in the whole process.
cudaError_t call(const std::function<void(Device&)>& body);

}  // namespace vgpu

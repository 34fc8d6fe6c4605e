// The CUDA API: errors, and choosing and describing devices.
#include <dlfcn.h>

#include <cstring>
#include <mutex>

#include "runtime/device.h"

namespace vgpu {
namespace {

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

void require_device(int index) {
  require(index >= 0 && index < kDeviceCount, cudaErrorInvalidDevice, "no such device");
}

}  // namespace

Device::Device()
    : memory(std::strtoull(setting("VGPU_MEMORY").c_str(), nullptr, 10)),
      executor(memory, std::strtoull(setting("VGPU_SEED").c_str(), nullptr, 10),
               setting("VGPU_LAUNCH_LOG")) {}

cudaError_t call(const std::function<void(Device&)>& body) {
  // Never destroyed: programs free device memory from their own static destructors.
  static Device* devices[kDeviceCount];
  static auto& mutex = *new std::recursive_mutex;
  const std::lock_guard lock(mutex);
  Device*& device = devices[current_device];
  try {
    if (!device) device = new Device;
    if (device->sticky) return last_error = device->sticky;
    body(*device);
    return cudaSuccess;
  } catch (const Failure& failure) {
    std::fprintf(stderr, "vgpu: %s\n", failure.message.c_str());
    if (failure.sticky) device->sticky = failure.status;
    return last_error = failure.status;
  }
}

}  // namespace vgpu

using namespace vgpu;

VGPU_API cudaError_t cudaPeekAtLastError() {
  call([](Device&) {});
  return last_error;
}

VGPU_API cudaError_t cudaGetLastError() {
  const cudaError_t status = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return status;
}

VGPU_API cudaError_t cudaGetDeviceCount(int* count) {
  // A CUDA build of PyTorch would go on to the driver, which is not there.
  Dl_info caller;
  const bool for_torch =
      dladdr(__builtin_return_address(0), &caller) && std::strstr(caller.dli_fname, "/torch/lib/");
  *count = for_torch ? 0 : kDeviceCount;
  return for_torch ? cudaErrorNoDevice : cudaSuccess;
}

VGPU_API cudaError_t cudaGetDevice(int* index) {
  *index = current_device;
  return cudaSuccess;
}

VGPU_API cudaError_t cudaSetDevice(int index) {
  return call([&](Device&) {
    require_device(index);
    current_device = index;
  });
}

VGPU_API cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

VGPU_API cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

VGPU_API cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int index) {
  return call([&](Device& device) {
    require_device(index);
    *out = {};
    std::strcpy(out->name, "Virtual GPU");
    out->major = 8;
    out->totalGlobalMem = device.memory.capacity();
    out->multiProcessorCount = limits::kMultiprocessors;
    out->warpSize = 32;
    out->maxThreadsPerBlock = limits::kBlockThreads;
    out->maxThreadsPerMultiProcessor = limits::kMultiprocessorThreads;
    out->sharedMemPerBlock = limits::kSharedBytes;
    out->sharedMemPerBlockOptin = out->sharedMemPerMultiprocessor = limits::kRaisedSharedBytes;
    std::memcpy(out->maxThreadsDim, &limits::kBlock, sizeof(Dim));
    std::memcpy(out->maxGridSize, &limits::kGrid, sizeof(Dim));
    out->unifiedAddressing = 1;
  });
}

VGPU_API cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int index) {
  constexpr std::pair<cudaDeviceAttr, int> kAttributes[] = {
      {cudaDevAttrComputeCapabilityMajor, 8},
      {cudaDevAttrComputeCapabilityMinor, 0},
      {cudaDevAttrMultiProcessorCount, limits::kMultiprocessors},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrMaxThreadsPerBlock, limits::kBlockThreads},
      {cudaDevAttrMaxThreadsPerMultiProcessor, limits::kMultiprocessorThreads},
      {cudaDevAttrMaxGridDimX, limits::kGrid.x},
      {cudaDevAttrMaxGridDimY, limits::kGrid.y},
      {cudaDevAttrMaxGridDimZ, limits::kGrid.z},
      {cudaDevAttrMaxSharedMemoryPerBlock, limits::kSharedBytes},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, limits::kRaisedSharedBytes},
      {cudaDevAttrUnifiedAddressing, 1}};
  return call([&](Device&) {
    require_device(index);
    for (const auto& [known, answer] : kAttributes) {
      if (known == attribute) return void(*value = answer);
    }
    throw Failure{cudaErrorNotSupported, format("unknown device attribute %d", attribute)};
  });
}

// Which GPUs there are, and why any of them cannot be used.
#include "kernels/cuda/status.h"

#include "kernels/cuda/stream.h"

namespace fheaccel {
namespace cuda {
namespace {

constexpr int kOldestCapability = 8;

std::string dotted(int major, int minor) {
  return std::to_string(major) + "." + std::to_string(minor);
}

}  // namespace

int count_devices() {
  int count = 0, driver = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return count;
  cudaGetLastError();
  cudaDriverGetVersion(&driver);
  if (driver == 0) throw DeviceFailure("no NVIDIA driver is installed");
  if (status == cudaErrorInsufficientDriver) {
    throw DeviceFailure("the NVIDIA driver supports CUDA " +
                        dotted(driver / 1000, driver % 1000 / 10) + "; update it for CUDA " +
                        std::to_string(CUDART_VERSION / 1000));
  }
  if (status != cudaErrorNoDevice) check(status);
  throw DeviceFailure("the NVIDIA driver sees no GPU; check CUDA_VISIBLE_DEVICES");
}

CudaDevice describe_device(int index) {
  CudaDevice device{"unknown", 0, 0, ""};
  try {
    cudaDeviceProp properties;
    check(cudaGetDeviceProperties(&properties, index));
    device.name = properties.name;
    device.total_bytes = properties.totalGlobalMem;
    if (properties.major < kOldestCapability) {
      throw DeviceFailure("its compute capability is " +
                          dotted(properties.major, properties.minor) + ", and the kernels need " +
                          dotted(kOldestCapability, 0));
    }
    const DeviceScope scope(index);
    check(cudaMemGetInfo(&device.free_bytes, &device.total_bytes));
  } catch (const DeviceFailure& failure) {
    device.problem = failure.what();
  }
  return device;
}

}  // namespace cuda

CudaStatus cuda_status() {
  CudaStatus status{true, {}, ""};
  try {
    const int count = cuda::count_devices();
    for (int i = 0; i < count; ++i) status.devices.push_back(cuda::describe_device(i));
  } catch (const DeviceFailure& failure) {
    status.problem = failure.what();
  }
  return status;
}

}  // namespace fheaccel

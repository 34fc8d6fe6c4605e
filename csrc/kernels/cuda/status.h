#pragma once

#include "kernels/backend.h"

namespace fheaccel::cuda {

// Throws a DeviceFailure that says why, unless the device is there and our kernels run on it.
CudaDevice require_device(int index);

}  // namespace fheaccel::cuda

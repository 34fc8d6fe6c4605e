#pragma once

#include "kernels/backend.h"

namespace fheaccel::cuda {

// At least one: with none it throws a DeviceFailure that says why.
int count_devices();
// Touches no other device, since even asking for free memory costs a context there.
CudaDevice describe_device(int index);

}  // namespace fheaccel::cuda

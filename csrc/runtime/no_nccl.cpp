// Takes the place of nccl.cpp and nccl_library.cpp in a CPU-only build.
#include "runtime/nccl.h"

namespace fheaccel {

int load_nccl(const std::string&) { throw DeviceFailure(cuda_status().problem); }

std::string nccl_unique_id() { throw DeviceFailure(cuda_status().problem); }

std::shared_ptr<NcclCommunicator> make_nccl_communicator(RingPtr, int, int) {
  throw DeviceFailure(cuda_status().problem);
}

}  // namespace fheaccel

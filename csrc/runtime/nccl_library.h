// The part of NCCL's C API that we use. It is declared here and found at run time, so that neither
// the build nor a single GPU needs NCCL.
#pragma once

#include <cuda_runtime_api.h>

#include <climits>
#include <cstddef>

namespace fheaccel::nccl {

using Result = int;
constexpr Result kSuccess = 0;
constexpr Result kInProgress = 7;
constexpr int kUint32 = 3;

using Handle = struct Opaque*;

struct UniqueId {
  char bytes[128];
};

// The start of ncclConfig_t. By `size` and `version`, NCCL gives later fields their defaults.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21400;
  int blocking = 0;
  int unset = INT_MIN;  // Padding here would be read as the next field.
};

struct Library {
  int version;
  const char* (*error_string)(Result);
  const char* (*last_error)(Handle);
  Result (*unique_id)(UniqueId*);
  Result (*init_rank)(Handle*, int size, UniqueId, int rank, Config*);
  Result (*async_error)(Handle, Result*);
  Result (*finalize)(Handle);
  Result (*abort)(Handle);
  Result (*group_start)();
  Result (*group_end)();
  Result (*send)(const void*, size_t count, int type, int peer, Handle, cudaStream_t);
  Result (*receive)(void*, size_t count, int type, int peer, Handle, cudaStream_t);
};

// Throws DeviceFailure until load_nccl() has succeeded.
const Library& library();

// Throws DeviceFailure unless the call has succeeded or is in progress.
void check(Result result);

}  // namespace fheaccel::nccl

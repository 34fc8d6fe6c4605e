// Back ends that follow an accelerator's dataflows where it has its own, and give the default bits.
#pragma once

#include <map>

#include "kernels/backend.h"

namespace fheaccel::chips {

constexpr char kDefaultKernels[] = "default";

// The names that `kernels` takes below. Any other gives std::invalid_argument.
std::vector<std::string> kernel_sets();

std::unique_ptr<Backend> on_cpu(const RingShape& ring, int threads,
                                const std::string& instruction_set, const std::string& kernels);
std::unique_ptr<Backend> on_cuda(const RingShape& ring, int device, const std::string& kernels);

// How often each of the chips' passes has been launched. Empty for the default kernels.
std::map<std::string, size_t> launch_counts(const Backend& backend);

}  // namespace fheaccel::chips

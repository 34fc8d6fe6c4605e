// For benchmarks.
#pragma once

#include <string>

namespace fheaccel {

// The seconds of one NTT of a 2^16 limb, and of its butterflies alone in registers: the best of so
// many turns each, on one thread.
std::pair<double, double> time_ntt_and_butterflies(const std::string& instruction_set, int turns);

}  // namespace fheaccel

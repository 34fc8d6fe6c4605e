// Random polynomials in the NTT domain, each a function of its seed.
#pragma once

#include "runtime/ring.h"

namespace fheaccel {

// A limb depends only on the seed, the stream and its prime.
Poly sample_uniform(const RingPtr& ring, const Basis& basis, const Seed& seed, Word stream);

// Small coefficients from a symmetric distribution, given as its cumulative table times 2^64.
Poly sample_small(const RingPtr& ring, const Basis& basis, const Seed& seed,
                  const std::vector<uint64_t>& thresholds);

}  // namespace fheaccel

// Random polynomials in the NTT domain, each a function of its seed. Nothing here branches on, or
// indexes by, a seed or a coefficient.
#pragma once

#include "runtime/ring.h"

namespace fheaccel {

// A limb depends only on the seed, the stream and its prime.
Poly sample_uniform(const RingPtr& ring, const Basis& basis, const Seed& seed, Word stream,
                    Lifetime lifetime);

// The same, over a key's place. See Poly::overwrite.
void overwrite_uniform(const Poly& place, const Seed& seed, Word stream);

// Small coefficients from a symmetric distribution, given as its cumulative table times 2^64.
Poly sample_small(const RingPtr& ring, const Basis& basis, const Seed& seed,
                  const std::vector<uint64_t>& thresholds);

// The same polynomial's N coefficients.
void sample_small(const RingPtr& ring, const Seed& seed, const std::vector<uint64_t>& thresholds,
                  int8_t* coefficients);

// Exactly `weight` of them are 1 or -1, and the others 0.
void sample_sparse(const Seed& seed, Word weight, Word count, int8_t* coefficients);

// The polynomial with these N coefficients.
Poly from_small(const RingPtr& ring, const Basis& basis, const int8_t* coefficients);

// From the operating system, for one use.
struct FreshSeed : Seed {
  FreshSeed();
  ~FreshSeed();
};

}  // namespace fheaccel

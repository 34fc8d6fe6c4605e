// Arithmetic that treats each prime on its own.
#pragma once

#include <optional>

#include "runtime/ring.h"

namespace fheaccel {

Poly ntt(const Poly& coefficients);
Poly inverse_ntt(const Poly& values);

// x(X^galois) times y, or times `constant` without a y. Without an x it is y or the constant.
// Only y may lie in a subring.
struct Term {
  std::optional<Poly> x, y;
  Integer constant;
  Word galois = 1;
};
using Sum = std::vector<Term>;

// factor * each sum, over `basis`, in one kernel call. The results vanish at the primes that
// divide the factor, and the operands need no limbs there.
std::vector<Poly> sum_products(const RingPtr& ring, const Basis& basis,
                               const std::vector<Sum>& sums, const Integer& factor = {});

}  // namespace fheaccel

// Exact changes of basis, from and to the NTT domain. Representatives are centred, so neither
// rounding nor a raised digit has a bias.
#pragma once

#include "runtime/ring.h"

namespace fheaccel {

// For each digit, x modulo the digit's primes as a polynomial over `basis`.
std::vector<Poly> mod_up(const Poly& x, const std::vector<Basis>& digits, const Basis& basis);

// factor * round(x * Q' / Q) for each x, from its own modulus Q to the modulus Q' of `basis`, which
// may both drop and add primes. This is rescaling, ModDown, or both at once.
std::vector<Poly> mod_switch(const std::vector<Poly>& polys, const Basis& basis,
                             const Integer& factor = {});

// The conversion that writes to `out` the polynomial whose coefficients are given in 30-bit two's
// complement digits: a limb for each digit, lowest first.
Conversion from_digits(const std::vector<const Word*>& digits, const Poly& out);

}  // namespace fheaccel

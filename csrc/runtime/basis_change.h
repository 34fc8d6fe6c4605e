// Exact changes of basis, from and to the NTT domain. Representatives are centred, so neither
// rounding nor a raised digit has a bias.
#pragma once

#include "runtime/conversions.h"

namespace fheaccel {

// For each x and then each digit, x modulo the digit's primes. This rank makes the limbs `basis`.
std::vector<Poly> mod_up(const std::vector<Poly>& polys, const std::vector<Basis>& digits,
                         const Basis& basis, const Spread& spread = {},
                         const Meanwhile& meanwhile = {});

// The same in base 2^bits. Each of `digits` is one prime, and a run of equal ones stands for the
// balanced digits of that limb's coefficients, lowest first.
std::vector<Poly> split_limbs(const std::vector<Poly>& polys, const std::vector<Basis>& digits,
                              int bits, const Basis& basis, const Spread& spread = {},
                              const Meanwhile& meanwhile = {});

// This rank's share of factor * round(x * Q' / Q) for each x, from the modulus Q of `from` to the
// Q' of `to`, which may both drop and add primes. This is rescaling, ModDown, or both at once.
std::vector<Poly> mod_switch(const std::vector<Poly>& polys, const Basis& from, const Basis& to,
                             const Spread& spread = {}, const Integer& factor = {});

// The conversion that writes to `out` the polynomial whose coefficients are given in 30-bit two's
// complement digits: a limb for each digit, lowest first.
Conversion from_digits(const std::vector<const Word*>& digits, const Poly& out);

}  // namespace fheaccel

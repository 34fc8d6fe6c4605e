// Hybrid key switching on one device.
//
// Digit j of a key encrypts the old secret on digit j's primes and zero on all others. The usual
// factor P, the special modulus, is in the operand instead of the key, so one key serves any P made
// of its special primes, and a low level pays for only as many as its digits need.
#pragma once

#include <array>

#include "runtime/arithmetic.h"

namespace fheaccel {

using Pair = std::array<Poly, 2>;

// One automorphism of the operand, switched with its key and added to `addends`.
struct KeyUse {
  std::vector<Pair> key;  // For each digit.
  Word galois;
  std::array<Sum, 2> addends;
};

// Raises `lifted`, which is P times a polynomial, once for all the uses. The results are over
// `extended`, the operand's primes and P's, and still carry the factor P: callers add up as many
// as they can before mod_switch divides it out.
std::vector<Pair> switch_keys(const Poly& lifted, const std::vector<Basis>& digits,
                              const Basis& extended, const std::vector<KeyUse>& uses);

}  // namespace fheaccel

// Hybrid key switching, in four dataflows over a team. docs/internals/ranks.md compares them.
//
// Digit j of a key encrypts the old secret on digit j's primes and zero on all others. The usual
// factor P, the special modulus, is in the operand instead of the key, so one key serves any P made
// of its special primes, and a low level pays for only as many as its digits need.
#pragma once

#include <array>

#include "runtime/arithmetic.h"
#include "runtime/team.h"

namespace fheaccel {

// One automorphism of an operand, switched with its key and added to one of the results.
struct KeyUse {
  std::vector<std::array<Poly, 2>> key;  // For each digit.
  Word galois;
  size_t result;
};

// A batch of key switches that share their communication. An operand is raised once for all its
// uses, and a result is brought down once for all its summands.
struct KeySwitch {
  std::vector<Poly> operands;             // Each P times a polynomial.
  std::vector<std::vector<KeyUse>> uses;  // Of each operand.
  std::vector<Basis> digits;              // Those that this rank has keys for.
  Basis basis, special;
  // What the halves of the results start from, P times their value. Called while limbs travel.
  std::function<std::vector<Sum>()> addends;
  // Without one, the results stay over both bases and keep the factor P.
  std::optional<Basis> target;
  // Unless zero, `digits` are those of split_limbs, which need no special primes.
  int base_bits = 0;
};

// Each gives the two halves of each result in turn. The first three give the same bits.
std::vector<Poly> broadcast(const Team& team, const KeySwitch& job);
std::vector<Poly> ring(const Team& team, const KeySwitch& job);
std::vector<Poly> input_broadcast(const Team& team, const KeySwitch& job);
// Needs a target, and digits that each lie on one member.
std::vector<Poly> output_aggregation(const Team& team, const KeySwitch& job);

}  // namespace fheaccel

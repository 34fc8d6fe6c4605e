// Cinnamon's instruction set (section 4.6), before registers and cycles are assigned. An operand is
// a whole limb. One of another prime than the operation's is first centred and reduced.
#pragma once

#include "accel/machine.h"
#include "runtime/tape.h"

namespace fheaccel::accel {

// Where `b` is missing, the constant stands for it. A missing `a` is zero.
enum class Opcode : int32_t {
  kLoad,
  kStore,
  kGenerate,  // The uniform half of a key, which `seeded` names.
  kNtt,
  kInverseNtt,    // Times the constant, which joins its 1 / N.
  kAutomorphism,  // By the constant.
  kTranspose,     // A part of one of those three.
  kAdd,           // a + b
  kSubtract,      // a - b
  kMultiply,      // a * b
  kAccumulate,    // a * b + c
  kBuffer,        // Writes a to the place `constant` of a conversion buffer.
  kConvert,       // The centred sum of a buffer's limbs times factors[constant].
  kSend,          // To `out`, which is on a neighbouring chip.
};

struct Operation {
  Opcode opcode;
  int chip, prime;
  std::array<LimbId, 3> in{kNoLimb, kNoLimb, kNoLimb};
  Word constant = 0;
  LimbId out = kNoLimb;
  int buffer = 0;
  LimbId seeded = kNoLimb;
};

// A limb's name is also its address in its chip's memory. A switch is one more chip.
struct Code {
  struct Limb : Tape::Limb {
    int chip;
    bool is_given = false, is_result = false;
  };

  int chips;
  std::vector<Word> primes;
  std::vector<Limb> limbs;
  std::vector<Operation> operations;  // In an order in which they can run.
  std::vector<std::vector<Word>> factors;
  std::vector<std::vector<LimbId>> names;  // For each chip, of its tape's limbs.

  LimbId add_limb(int chip, int prime, int log_size, Role role = Role::kCiphertext) {
    limbs.push_back({{role, log_size, prime}, chip});
    return limbs.size() - 1;
  }
};

}  // namespace fheaccel::accel

// One rank's work limb by limb, as a static scheduler needs it. Every limb is written once.
#pragma once

#include <variant>
#include <vector>

#include "kernels/backend.h"
#include "runtime/communicator.h"

namespace fheaccel {

using LimbId = int32_t;
constexpr LimbId kNoLimb = -1;

// The entries follow the back end's calls, with names in place of addresses.
struct Tape {
  // One that no entry writes is given: an input, a key or a plaintext.
  struct Limb {
    Role role = Role::kCiphertext;
    int log_size;
    int prime = -1;  // Unknown for one that came from another rank and was never read.
  };

  struct Transform {
    bool inverse;
    LimbId in, out;
    Word factor;
  };

  // Each target is the NTT of the centred sum of the sources times its factors, plus its addend.
  // A digit of a limb is noted as the whole limb, which costs a chip the same.
  struct Conversion {
    struct Target {
      LimbId out, addend;
      Word addend_factor;
      std::vector<Word> factors;
    };
    std::vector<LimbId> sources;
    std::vector<Target> targets;
  };

  // Those of one call and one prime.
  struct Sums {
    struct Term {
      LimbId x, y;
      Word galois, constant;
    };
    struct Sum {
      LimbId out;
      Word factor;
      std::vector<Term> terms;
    };
    int prime;
    std::vector<Sum> sums;
  };

  struct Exchange {
    struct Message {
      int peer;
      std::vector<LimbId> limbs;
    };
    Collective kind;
    std::vector<Message> sends, receives;
  };

  std::vector<Word> primes;
  std::vector<Limb> limbs;
  std::vector<std::variant<Transform, Conversion, Sums, Exchange>> entries;
  std::vector<LimbId> results;
};

}  // namespace fheaccel

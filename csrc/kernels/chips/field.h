// One prime's arithmetic and roots of unity, as the passes use them.
#pragma once

#include "kernels/backend.h"
#include "kernels/chips/tile.h"

namespace fheaccel::chips {

// Results are in [0, q). Products are Montgomery's, so constants are stored times R = 2^32.
struct Field {
  Word q;
  Word inverse;  // 1 / q modulo R

  // From [0, 2 * bound) to [0, bound): if the difference wraps, it is the larger.
  static FHEACCEL_IN_BLOCK Word reduce_once(Word x, Word bound) {
    return x - bound < x ? x - bound : x;
  }
  static FHEACCEL_IN_BLOCK Word upper_product(Word a, Word b) { return uint64_t{a} * b >> 32; }

  // For a and b in [0, q).
  FHEACCEL_IN_BLOCK Word add(Word a, Word b) const { return reduce_once(a + b, q); }
  FHEACCEL_IN_BLOCK Word subtract(Word a, Word b) const { return reduce_once(a + q - b, q); }

  // x * w / R, for any x and w < q.
  FHEACCEL_IN_BLOCK Word multiply(Word x, Word w) const {
    return subtract(upper_product(x, w), upper_product(x * (w * inverse), q));
  }

  // sum / R, for a sum below 4qR.
  FHEACCEL_IN_BLOCK Word reduce(uint64_t sum) const {
    const Word upper = reduce_once(reduce_once(sum >> 32, 2 * q), q);
    return subtract(upper, upper_product(Word(sum) * inverse, q));
  }
};

// Every root of unity as a product from two small tables, in the manner of REED's twiddle
// generation (4.1). An angle counts 2^-kLogTurn of a turn, so it means the same in every subring.
struct Roots {
  static constexpr int kLogTurn = kMaxLogSize + 1;
  static constexpr int kLogCoarse = kMinLogSize + 1;
  static constexpr int kLogFine = kLogTurn - kLogCoarse;

  Word coarse[1 << kLogCoarse], fine[1 << kLogFine];  // Times R.

  // Of the root of order 2^log_order to the power `exponent`, or of its inverse.
  template <bool kInverse>
  static FHEACCEL_IN_BLOCK Word angle(Word exponent, int log_order) {
    return (kInverse ? 0 - exponent : exponent) << (kLogTurn - log_order) & ((1 << kLogTurn) - 1);
  }

  // For orders up to 2^kLogCoarse.
  FHEACCEL_IN_BLOCK Word at_coarse(Word angle) const { return coarse[int(angle >> kLogFine)]; }
  FHEACCEL_IN_BLOCK Word at(Word angle, Field field) const {
    return field.multiply(at_coarse(angle), fine[int(angle % (1 << kLogFine))]);
  }
};

}  // namespace fheaccel::chips

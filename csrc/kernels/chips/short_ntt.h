// The short NTTs that F1 and REED build a long one from.
#pragma once

#include "kernels/chips/field.h"

namespace fheaccel::chips {

// out = factor * transform(in) / R, where the inverse leaves out its division by the size.
struct TransformJob {
  const Word* in;
  Word* out;
  const Roots* roots;
  Field field;
  Word factor;
};

enum class Wrap { kCyclic, kNegacyclic };

// Transforms each lane's vector in place, from natural to bit-reversed order or, for the inverse,
// back. The forward negacyclic and the inverse cyclic transform decimate in time, with
// Cooley-Tukey butterflies; the other two in frequency, with Gentleman-Sande ones.
template <Wrap kWrap, bool kInverse, class Block>
FHEACCEL_IN_BLOCK void short_ntt(Block block, const TransformJob job, int log_length) {
  constexpr bool kInTime = (kWrap == Wrap::kNegacyclic) != kInverse;
  const Field field = job.field;
  for (int stage = 0; stage < log_length; ++stage) {
    const int log_gap = kInverse ? stage : log_length - 1 - stage;
    const int log_groups = log_length - 1 - log_gap;
    block.each_lane(1 << (log_length - 1), [=](Word pair, Word lane) {
      const Word odd_exponent = bit_reverse(pair >> log_gap, log_groups + 1) + 1;
      const Word twiddle = job.roots->at_coarse(
          kWrap == Wrap::kCyclic ? Roots::angle<kInverse>(pair & ((1 << log_gap) - 1), log_gap + 1)
                                 : Roots::angle<kInverse>(odd_exponent, log_groups + 2));
      const Word i = lower_of_pair(pair, log_gap);
      Word &low = block.at(i, lane), &high = block.at(i + (1 << log_gap), lane);
      const Word a = low, b = kInTime ? field.multiply(high, twiddle) : high;
      low = field.add(a, b);
      high = kInTime ? field.subtract(a, b) : field.multiply(a + field.q - b, twiddle);
    });
  }
}

// Multiplies word i of each lane by psi^exponent(i, lane) or its inverse, where psi has order
// 2^(log_size + 1), and if kScaled by the job's factor.
template <bool kInverse, bool kScaled, class Block, class Exponent>
FHEACCEL_IN_BLOCK void twist(Block block, const TransformJob job, int log_length, int log_size,
                             Exponent exponent) {
  block.each_lane(1 << log_length, [=](Word i, Word lane) {
    const Word angle = Roots::angle<kInverse>(exponent(i, lane), log_size + 1);
    const Word x = job.field.multiply(block.at(i, lane), job.roots->at(angle, job.field));
    block.at(i, lane) = kScaled ? job.field.multiply(x, job.factor) : x;
  });
}

}  // namespace fheaccel::chips

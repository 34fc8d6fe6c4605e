// Cinnamon's base conversion unit (4.7). It buffers the few inputs instead of the many outputs, and
// then streams out one whole output limb after another.
#pragma once

#include "kernels/chips/field.h"

namespace fheaccel::chips::cinnamon {

constexpr int kLimbBuffers = 13;

// One Conversion, up to its NTT. With more inputs than buffers it takes several rounds, each of
// which adds to the outputs of the last. The chip's conversion is approximate; the quotient that
// makes ours exact is one more input, which is summed as the others arrive.
struct Convert {
  static constexpr const char* kName = "cinnamon convert";
  static constexpr int kLogTile = 8;
  static constexpr Word kTile = 1 << kLogTile;
  // After the limb buffers come the two halves of the quotient's fixed-point sum.
  static constexpr Word kLower = kLimbBuffers * kTile, kUpper = kLower + kTile;

  const Conversion::Source* sources;
  const Field* fields;  // One for each target.
  const Word* matrix;   // The Conversion's, times R.
  Limbs to;
  int source_count, target_count, log_size;

  Tiling tiling() const { return {log_size - kLogTile, kUpper + kTile, kTile}; }

  template <class Block>
  FHEACCEL_IN_BLOCK void run(Block block, Word, Word tile) const {
    block.each(kTile, [=](size_t i) {
      block.buffer[kLower + i] = 0;
      block.buffer[kUpper + i] = 1 << (kQuotientBits - 33);
    });
    int first = 0;
    do {
      const int count = source_count - first < kLimbBuffers ? source_count - first : kLimbBuffers;
      for (int s = 0; s < count; ++s) fill(block, s, sources[first + s], tile);
      stream<kLimbBuffers>(block, first, count, tile);
      first += count;
    } while (first < source_count);
  }

  // Stage one, for one input.
  template <class Block>
  static FHEACCEL_IN_BLOCK void fill(Block block, int slot, Conversion::Source source, Word tile) {
    Word* buffer = block.buffer;
    block.each(kTile, [=](size_t i) {
      const Word y = (buffer + slot * kTile)[i] = (source.limb + tile * kTile)[i];
      const uint64_t sum =
          (uint64_t{buffer[kUpper + i]} << 32 | buffer[kLower + i]) + uint64_t{y} * source.weight;
      buffer[kLower + i] = sum;
      buffer[kUpper + i] = sum >> 32;
    });
  }

  // Stage two. The number of multipliers at work becomes a constant, so that their loop unrolls.
  template <int kCount, class Block>
  FHEACCEL_IN_BLOCK void stream(Block block, int first, int count, Word tile) const {
    if constexpr (kCount > 0) {
      if (count < kCount) return stream<kCount - 1>(block, first, count, tile);
    }
    for (int t = 0; t < target_count; ++t) {
      const Field field = fields[t];
      const Word* row = matrix + t * (source_count + 1);
      Word factors[kCount + 1];
      for (int s = 0; s < kCount; ++s) factors[s] = row[first + s];
      factors[kCount] = first + kCount == source_count ? row[source_count] : 0;
      Word* out = to[t] + tile * kTile;
      const auto product = [&](size_t i) {
        const Word quotient = block.buffer[kUpper + i] >> (kQuotientBits - 32);
        uint64_t sum = uint64_t{quotient} * factors[kCount];
        for (int s = 0; s < kCount; ++s) sum += uint64_t{block.buffer[s * kTile + i]} * factors[s];
        return field.reduce(sum);
      };
      if (first == 0) {
        block.each(kTile, [&](size_t i) { out[i] = product(i); });
      } else {
        block.each(kTile, [&](size_t i) { out[i] = field.add(out[i], product(i)); });
      }
    }
  }
};

}  // namespace fheaccel::chips::cinnamon

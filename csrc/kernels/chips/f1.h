// F1's automorphism unit (5.1) and four-step NTT (5.2). A limb is G chunks of E words. Both units
// work within chunks only, and reach across them through a transpose.
#pragma once

#include "kernels/chips/short_ntt.h"
#include "kernels/chips/shuffle.h"

namespace fheaccel::chips::f1 {

// G x E. The chip has E = 128 and G <= E, so rings above its 2^14 take E = 256.
inline Shape chunks(int log_size) {
  const int log_chunk = log_size <= 14 ? 7 : 8;
  return {log_size - log_chunk, log_chunk};
}

// Exchanges the off-diagonal quadrants of a square, then those of each quadrant, and so on. Down to
// squares of kLanes, the addresses of the store do that.
struct Transpose {
  static constexpr const char* kName = "f1 transpose";
  Limbs from, to;
  Shape shape;

  Tiling tiling() const { return shape.by_columns(); }

  template <int kLogSide, class Block>
  FHEACCEL_IN_BLOCK void swap_quadrants(Block block) const {
    constexpr Word kSide = 1 << kLogSide;
    block.each_word(shape.log_rows - 1, [=](Word pair, Word lane) {
      if (!(lane & kSide)) return;
      const Word top = lower_of_pair(pair, kLogSide), upper_right = block.at(top, lane);
      block.at(top, lane) = block.at(top + kSide, lane - kSide);
      block.at(top + kSide, lane - kSide) = upper_right;
    });
    if constexpr (kLogSide > 0) swap_quadrants<kLogSide - 1>(block);
  }

  template <class Block>
  FHEACCEL_IN_BLOCK void run(Block block, Word job, Word tile) const {
    load_columns(block, from[job], shape, tile * kLanes);
    swap_quadrants<kLogLanes - 1>(block);
    Word* rows = to[job] + (tile * kLanes << shape.log_rows);
    const int log_length = shape.log_rows;
    block.each_lane(1 << log_length, [=](Word i, Word lane) {
      (rows + (i % kLanes << log_length) + (i - i % kLanes))[lane] = block.at(i, lane);
    });
  }
};

// The E-point NTT of each chunk, which decimates in time in both directions, and the twiddle
// multiplier. The twiddles also hold the negacyclic twist of whichever short NTT is cyclic. A chunk
// of coefficients is every G-th one; a chunk of values is E neighbours.
template <bool kInverse>
struct FirstNtt {
  static constexpr const char* kName = kInverse ? "f1 inverse first ntt" : "f1 first ntt";
  const TransformJob* jobs;
  Limbs to;
  Shape shape;  // G x E

  Tiling tiling() const { return shape.by_rows(); }

  template <class Block>
  FHEACCEL_IN_BLOCK void run(Block block, Word index, Word tile) const {
    const TransformJob job = jobs[index];
    const Word first = tile * kLanes;
    const int log_g = shape.log_rows, log_e = shape.log_columns;
    if constexpr (kInverse) {
      load_rows(block, job.in, shape, first);
      short_ntt<Wrap::kCyclic, true>(block, job, log_e);
      const Word spare = 1 << log_e;
      block.each_lane(1, [=](Word, Word lane) {
        block.at(spare, lane) = 2 * bit_reverse(first + lane, log_g) + 1;
      });
      twist<true, true>(block, job, log_e, shape.log_size(),
                        [=](Word i, Word lane) { return block.at(spare, lane) * i; });
    } else {
      load_columns(block, job.in, {log_e, log_g}, first);
      short_ntt<Wrap::kNegacyclic, false>(block, job, log_e);
      twist<false, true>(block, job, log_e, shape.log_size(), [=](Word i, Word lane) {
        return (2 * bit_reverse(i, log_e) + 1) * (first + lane);
      });
    }
    store_rows(block, to[index], shape, first);
  }
};

// The G-point NTT of each transposed row, which decimates in frequency in both directions.
template <bool kInverse>
struct SecondNtt {
  static constexpr const char* kName = kInverse ? "f1 inverse second ntt" : "f1 second ntt";
  const TransformJob* jobs;
  Limbs from;
  Shape shape;  // E x G

  Tiling tiling() const { return shape.by_rows(); }

  template <class Block>
  FHEACCEL_IN_BLOCK void run(Block block, Word index, Word tile) const {
    const TransformJob job = jobs[index];
    const Word first = tile * kLanes;
    load_rows(block, from[index], shape, first);
    if constexpr (kInverse) {
      short_ntt<Wrap::kNegacyclic, true>(block, job, shape.log_columns);
      store_columns(block, job.out, {shape.log_columns, shape.log_rows}, first);
    } else {
      short_ntt<Wrap::kCyclic, false>(block, job, shape.log_columns);
      store_rows(block, job.out, shape, first);
    }
  }
};

// Puts each word of a chunk in its final column. In natural order every chunk would take the same
// permutation here, and each column its own below; bit-reversed order exchanges the two.
struct PermuteColumns {
  static constexpr const char* kName = "f1 permute columns";
  const AutomorphismJob* jobs;
  Limbs to;
  Shape shape;  // G x E

  Tiling tiling() const { return shape.by_rows(); }

  template <class Block>
  FHEACCEL_IN_BLOCK void run(Block block, Word index, Word tile) const {
    const AutomorphismJob job = jobs[index];
    const Word first = tile * kLanes;
    load_rows(block, job.in, shape, first);
    shuffle_tree(block, shape.log_columns, job.step,
                 [&](Word lane) { return job.destination(first + lane, shape) >> shape.log_rows; });
    store_rows(block, to[index], shape, first);
  }
};

// Between two transposes, puts each word of a column in its final row.
struct PermuteRows {
  static constexpr const char* kName = "f1 permute rows";
  const AutomorphismJob* jobs;
  Limbs limbs;
  Shape shape;  // E x G

  Tiling tiling() const { return shape.by_rows(); }

  template <class Block>
  FHEACCEL_IN_BLOCK void run(Block block, Word index, Word tile) const {
    const Word step = jobs[index].step;
    load_rows(block, limbs[index], shape, tile * kLanes);
    shuffle_tree(block, shape.log_columns, step, [=](Word) { return step / 2; });
    store_rows(block, limbs[index], shape, tile * kLanes);
  }
};

}  // namespace fheaccel::chips::f1

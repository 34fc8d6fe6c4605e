// REED's hybrid NTT (4.1, Algorithm 1) and automorphism (4.2, Algorithm 2). A limb is N1 rows of N2
// words, one in each of N2 memories, and it keeps that shape throughout: nothing is transposed.
#pragma once

#include "kernels/chips/short_ntt.h"
#include "kernels/chips/shuffle.h"

namespace fheaccel::chips::reed {

// N1 x N2. The memories are the hardware, so a smaller ring has fewer rows.
inline Shape memories(int log_size, int log_n2) { return {log_size - log_n2, log_n2}; }

// The pre-processing by powers of psi, the N1-point NTT of each column, and the Hadamard product
// with powers of omega = psi^2. The inverse flows the other way, and comes after RowNtt.
template <bool kInverse>
struct ColumnNtt {
  static constexpr const char* kName = kInverse ? "reed inverse column ntt" : "reed column ntt";
  const TransformJob* jobs;
  Shape shape;

  Tiling tiling() const { return shape.by_columns(); }

  template <class Block>
  FHEACCEL_IN_BLOCK void run(Block block, Word index, Word tile) const {
    const TransformJob job = jobs[index];
    const Word first = tile * kLanes;
    const int log_n1 = shape.log_rows, log_n2 = shape.log_columns, log_size = shape.log_size();
    const auto preprocess = [=] {
      twist<kInverse, true>(block, job, log_n1, log_size,
                            [=](Word i, Word lane) { return (i << log_n2) + first + lane; });
    };
    const auto hadamard = [=] {
      twist<kInverse, false>(block, job, log_n1, log_size, [=](Word i, Word lane) {
        return 2 * bit_reverse(i, log_n1) * (first + lane);
      });
    };
    load_columns(block, kInverse ? job.out : job.in, shape, first);
    kInverse ? hadamard() : preprocess();
    short_ntt<Wrap::kCyclic, kInverse>(block, job, log_n1);
    kInverse ? preprocess() : hadamard();
    store_columns(block, job.out, shape, first);
  }
};

// The N2-point NTT of each row. Algorithm 1's result is by columns; with both indices bit-reversed,
// as the butterflies leave them, that is the back end's own order.
template <bool kInverse>
struct RowNtt {
  static constexpr const char* kName = kInverse ? "reed inverse row ntt" : "reed row ntt";
  const TransformJob* jobs;
  Shape shape;

  Tiling tiling() const { return shape.by_rows(); }

  template <class Block>
  FHEACCEL_IN_BLOCK void run(Block block, Word index, Word tile) const {
    const TransformJob job = jobs[index];
    load_rows(block, kInverse ? job.in : job.out, shape, tile * kLanes);
    short_ntt<Wrap::kCyclic, kInverse>(block, job, shape.log_columns);
    store_rows(block, job.out, shape, tile * kLanes);
  }
};

// The words at one address of all the memories go to one other address, so a row is read, shuffled
// and written once. Algorithm 2's `index` is the row's destination; on values it starts from
// step / 2.
struct Automorphism {
  static constexpr const char* kName = "reed automorphism";
  const AutomorphismJob* jobs;
  Limbs to;
  Shape shape;

  Tiling tiling() const { return shape.by_rows(); }

  template <class Block>
  FHEACCEL_IN_BLOCK void run(Block block, Word index, Word tile) const {
    const AutomorphismJob job = jobs[index];
    const Word first = tile * kLanes;
    const int log_n1 = shape.log_rows, log_n2 = shape.log_columns;
    load_rows(block, job.in, shape, first);
    shuffle_tree(block, log_n2, job.step,
                 [&](Word lane) { return job.destination(first + lane, shape) >> log_n1; });
    block.each_word(log_n2, [&](Word i, Word lane) {
      const Word address = job.destination(first + lane, shape) & ((1 << log_n1) - 1);
      (to[index] + (bit_reverse(address, log_n1) << log_n2))[i] = block.at(i, lane);
    });
  }
};

}  // namespace fheaccel::chips::reed

// The CUDA kernels' launchers, and the tables in device memory that tell each block its limb.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/backend.h"

namespace fheaccel::cuda {

// For Montgomery's reduction, with R = 2^32, which suits a long sum of products.
struct Modulus {
  Word q;
  Word minus_inverse;  // -1 / q modulo R
  Word r;              // R modulo q
};

// For Shoup's product, which suits a factor that many words share.
struct Factor {
  Word value;
  Word companion;
};

template <class T>
struct Table {
  const T* rows;
  size_t count;
};

// Where the table holds the companion of twiddle i; the twiddle follows from that by one product.
// Bits 2 and 3 trade places so that neighbouring threads, which read eight each, fill a sector.
FHEACCEL_INLINE Word twiddle_place(Word i) { return (i & ~12u) | (i & 4) << 1 | (i & 8) >> 1; }

// `in` may be `out`, and its words are below 2q.
//   forward: out = factor * transform(in) + second_factor * addend
//   inverse: out = factor * transform(in), without the division by the size. The last stage takes
//            the factor in, and second_factor is its product with that stage's twiddle.
struct alignas(16) TransformJob {
  const Word* in;
  Word* out;
  const Word* twiddles;
  Word q, minus_q;
  Factor factor, second_factor;
  const Word* addend;  // May be null.
};
void launch_ntt(cudaStream_t stream, int log_size, Table<TransformJob> jobs);
void launch_inverse_ntt(cudaStream_t stream, int log_size, Table<TransformJob> jobs);

// A few targets of one Conversion, which share each read of a source. Both of the conversion's
// kernels take the matrix times R, and leave z[t] below 2q.
constexpr int kGroupTargets = 8;
struct alignas(16) ConversionColumn {
  Word entries[kGroupTargets];
  const Word* source;  // Null in the last column, which is the quotient's.
  Word weight;
};
struct alignas(16) ConversionGroup {
  struct alignas(16) Target {
    Word* out;  // Null where the group is not full.
    Modulus modulus;
  };
  Target targets[kGroupTargets];
  int first_column;
  int source_count;
};
void launch_conversions(cudaStream_t stream, int log_size, Table<ConversionGroup> groups,
                        Table<ConversionColumn> columns);

// A target that takes a digit of its source instead.
struct alignas(16) DigitJob {
  const Word* source;
  Word* out;
  Digit digit;
  Word offset, minus_q;
  Factor one;
};
void launch_digits(cudaStream_t stream, int log_size, Table<DigitJob> jobs);

// A conversion on tensor cores, as a product of matrices of bytes. A step takes kStepSources
// sources, and the last place of the last step is the quotient's.
constexpr int kStepSources = 8;
constexpr int kMaxSteps = 3;
struct alignas(16) TensorSource {
  const Word* limb;  // Null in the places that are left over.
  Word weight;
};
struct alignas(16) TensorTarget {
  Word* out;  // Null where the group is not full.
  Word q, minus_inverse;
};
// One step for one group. Byte j of words[h][4n + s][b] is byte b of 256^j times the entry for
// source 4h + s and the group's target n / 2 + n % 2 * 4.
struct alignas(16) TensorTile {
  Word words[2][32][4];
};
// Job i has the i-th run of steps * kStepSources sources.
struct TensorJob {
  int first_group, group_count;
};
struct TensorTables {
  Table<TensorJob> jobs;
  Table<TensorSource> sources;
  Table<TensorTarget> targets;  // kGroupTargets for each group,
  Table<TensorTile> tiles;      // and `steps` of these.
};
// Defined only where the build has found CUTLASS.
void launch_tensor_conversions(cudaStream_t stream, int log_size, int steps, TensorTables tables);

// Consecutive sums of one prime, which a block takes through one tile together.
struct alignas(8) SumBatch {
  int first_sum, sum_count;
};
struct alignas(16) SumJob {
  Word* out;
  int first_term, term_count;
  Factor factor, factor_times_r;
  Word q, r;
  Word inverse_galois;  // Of the automorphism that the sum applies to its shared operands.
};
struct alignas(16) TermJob {
  const Word* x;
  const Word* y;
  Word galois, constant;
  int y_shift;
};
// `widest` is the most sums in a batch.
void launch_sums(cudaStream_t stream, int log_n, int widest, Table<SumBatch> batches,
                 Table<SumJob> sums, Table<TermJob> terms);

struct alignas(16) Slot {
  double real, imaginary;
};
struct DigitLimbs {
  Word* limbs[kMaxEmbeddingDigits];  // Null above the top one.
};
// Overwrites the slots.
void launch_embedding(cudaStream_t stream, int log_size, int log_slots, double scale,
                      const Slot* twiddles, Slot* slots, Table<DigitLimbs> digits);

struct UniformJob {
  Word* out;
  Word q;
  Word stream;
};
void launch_uniform(cudaStream_t stream, int log_n, const Seed& seed, Table<UniformJob> jobs);
void launch_small(cudaStream_t stream, int log_n, const Seed& seed,
                  const std::vector<uint64_t>& thresholds, Word* out);

}  // namespace fheaccel::cuda

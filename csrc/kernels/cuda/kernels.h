// The CUDA kernels' launchers, and the tables in device memory that tell each block its limb.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/backend.h"

namespace fheaccel::cuda {

// Products are Montgomery's, with R = 2^32. Unlike Shoup's they need no second table of twiddles,
// which would be as many bytes to read again as the limb itself.
struct Modulus {
  Word q;
  Word minus_inverse;  // -1 / q modulo R
  Word r;              // R modulo q
};

template <class T>
struct Table {
  const T* rows;
  size_t count;
};

// out = (factor * transform(in) + addend_factor * addend) / R, where the inverse transform leaves
// out its division by the size. `in` may be `out`, and its words are below 2q.
struct alignas(16) TransformJob {
  const Word* in;
  Word* out;
  const Word* twiddles;  // Times R.
  const Word* addend;    // May be null; the inverse has none.
  Modulus modulus;
  Word factor;
  Word addend_factor;
};
void launch_ntt(cudaStream_t stream, int log_size, Table<TransformJob> jobs);
void launch_inverse_ntt(cudaStream_t stream, int log_size, Table<TransformJob> jobs);

// A few targets of one Conversion, which share each read of a source. Target t receives z[t] / R,
// below 2q.
constexpr int kGroupTargets = 8;
struct alignas(16) ConversionColumn {
  Word entries[kGroupTargets];
  const Word* source;  // Null in the last column, which is the quotient's.
  Word weight;
};
struct ConversionGroup {
  struct Target {
    Word* out;  // Null where the group is not full.
    Modulus modulus;
  };
  Target targets[kGroupTargets];
  int first_column;
  int source_count;
};
void launch_conversions(cudaStream_t stream, int log_size, Table<ConversionGroup> groups,
                        Table<ConversionColumn> columns);

// A Products::Sum, whose factor here is times R^2.
struct alignas(16) SumJob {
  Word* out;
  Modulus modulus;
  Word factor;
  int first_term;
  int term_count;
};
void launch_sums(cudaStream_t stream, int log_n, Table<SumJob> sums, Table<Products::Term> terms);

struct UniformJob {
  Word* out;
  Word q;
  Word stream;
};
void launch_uniform(cudaStream_t stream, int log_n, const Seed& seed, Table<UniformJob> jobs);
void launch_small(cudaStream_t stream, int log_n, const Seed& seed,
                  const std::vector<uint64_t>& thresholds, Word* out);

}  // namespace fheaccel::cuda

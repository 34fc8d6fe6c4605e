// Sums of products, with automorphisms and periodic operands folded into the reads.
//
// A block takes all the sums of one prime through one tile of their operands, so what they share
// crosses global memory once. A sum under an automorphism reads that tile too, and writes the one
// that it maps to: all the baby steps of a matrix take one pass over the raised digits.
#include "kernels/cuda/common.cuh"

namespace fheaccel::cuda {
namespace {

constexpr int kWords = 4;  // for each thread
constexpr int kLogWarpWords = 7;
constexpr int kLogWarps = 3;
constexpr int kThreads = 32 << kLogWarps;
constexpr int kResidentBlocks = 4;  // Aiming at six, ptxas spills.
using Four = Run<kWords>;

// An automorphism keeps aligned runs together: four words are one read, and a warp's are coalesced.
__device__ __forceinline__ Four read_x(const TermJob& term, Word first, int log_n) {
  if (!term.x) return {1, 1, 1, 1};
  if (term.galois == 1) return Four::load(global(term.x) + first);
  const Word low = automorphism_source(first, term.galois, log_n);
  const Word high = automorphism_source(first + 2, term.galois, log_n);
  Four x = Four::load(global(term.x) + (low & ~3));
  if (low & 2) x = {x[2], x[3], x[0], x[1]};
  if (low & 1) x = {x[1], x[0], x[2], x[3]};
  if (high & 1) x = {x[0], x[1], x[3], x[2]};
  return x;
}

__device__ __forceinline__ Four read_y(const TermJob& term, Word first) {
  if (!term.y) return {term.constant, term.constant, term.constant, term.constant};
  const Word* y = global(term.y) + (first >> term.y_shift);
  if (term.y_shift == 0) return Four::load(y);
  if (term.y_shift > 1) return {*y, *y, *y, *y};
  const auto pair = Run<2>::load(y);
  return {pair[0], pair[0], pair[1], pair[1]};
}

__device__ __forceinline__ Four sum_at(const SumJob& job, const TermJob* terms, Word first,
                                       int log_n) {
  uint64_t sums[kWords] = {};
  for (int left = job.term_count; left > 0;) {
#pragma unroll 1
    for (int t = min(left, kProductsPerFold); t > 0; --t) {
      const TermJob term = *terms++;
      // y first: its read is then under way while x's words are put in order.
      const Four y = read_y(term, first), x = read_x(term, first, log_n);
#pragma unroll
      for (int i = 0; i < kWords; ++i) sums[i] = multiply_add(x[i], y[i], sums[i]);
    }
    if ((left -= kProductsPerFold) <= 0) break;
#pragma unroll
    for (uint64_t& sum : sums) sum = fold(sum, job.r);
  }
  Four out;
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    const Word low = multiply(sums[i], job.factor, -job.q);
    const Word high = multiply(sums[i] >> 32, job.factor_times_r, -job.q);
    out[i] = reduce_once(reduce_once(low + high, 2 * job.q), job.q);
  }
  return out;
}

// The warps are in 2^log_ways sets, which take the sums in turn. The more sets, the narrower the
// tile, and the more operands fit the L1 cache.
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    sum_products(const SumBatch* __restrict__ batches, const SumJob* __restrict__ jobs,
                 const TermJob* __restrict__ terms, int log_n, int log_ways) {
  const int log_tile = kLogWarpWords + kLogWarps - log_ways, log_tiles = log_n - log_tile;
  const SumBatch batch = batches[job_index(log_tiles)];
  const Word place = threadIdx.x * kWords;
  const Word own = (tile_index(log_tiles) << log_tile) + (place & ((1 << log_tile) - 1));
#pragma unroll 1
  for (int s = place >> log_tile; s < batch.sum_count; s += 1 << log_ways) {
    const SumJob job = jobs[batch.first_sum + s];
    const Word first =
        job.inverse_galois == 1 ? own : automorphism_source(own, job.inverse_galois, log_n) & ~3;
    sum_at(job, terms + job.first_term, first, log_n).store(global(job.out) + first);
  }
}

}  // namespace

void launch_sums(cudaStream_t stream, int log_n, int widest, Table<SumBatch> batches,
                 Table<SumJob> sums, Table<TermJob> terms) {
  int log_ways = 0;
  while (log_ways < kLogWarps && 2 << log_ways <= widest) ++log_ways;
  launch(sum_products, stream, batches.count << (log_n - kLogWarpWords - kLogWarps + log_ways),
         kThreads, batches.rows, sums.rows, terms.rows, log_n, log_ways);
}

}  // namespace fheaccel::cuda

// Sums of products, with automorphisms and periodic operands folded into the reads. The sums of one
// prime are neighbours in the grid, so the operands that they share come from the L2 cache.
#include "kernels/cuda/common.cuh"

namespace fheaccel::cuda {
namespace {

constexpr int kWords = 4;  // for each thread
constexpr int kLogTile = 10;
constexpr int kThreads = (1 << kLogTile) / kWords;
constexpr int kResidentBlocks = 6;  // Aiming at the full eight, ptxas spills on sm_80.
using Four = Run<kWords>;

// An automorphism keeps aligned runs together: four words are one read, and a warp's are coalesced.
__device__ __forceinline__ Four read_x(const Products::Term& term, Word first, int log_n) {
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

__device__ __forceinline__ Four read_y(const Products::Term& term, Word first) {
  if (!term.y) return {term.constant, term.constant, term.constant, term.constant};
  const Word* y = global(term.y) + (first >> term.y_shift);
  if (term.y_shift == 0) return Four::load(y);
  if (term.y_shift > 1) return {*y, *y, *y, *y};
  const auto pair = Run<2>::load(y);
  return {pair[0], pair[0], pair[1], pair[1]};
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    sum_products(const SumJob* __restrict__ jobs, const Products::Term* __restrict__ terms,
                 int log_n) {
  const SumJob job = jobs[job_index(log_n - kLogTile)];
  const Modulus& m = job.modulus;
  const Word first = (tile_index(log_n - kLogTile) << kLogTile) + threadIdx.x * kWords;
  terms += job.first_term;

  uint64_t sums[kWords] = {};
  for (int left = job.term_count; left > 0; left -= kProductsPerFold) {
#pragma unroll 1
    for (int t = min(left, kProductsPerFold); t > 0; --t) {
      const Products::Term term = *terms++;
      // y first: its read is then under way while x's words are put in order.
      const Four y = read_y(term, first), x = read_x(term, first, log_n);
#pragma unroll
      for (int i = 0; i < kWords; ++i) sums[i] += uint64_t{x[i]} * y[i];
    }
#pragma unroll
    for (uint64_t& sum : sums) sum = fold(sum, m);
  }
  Four out;
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    out[i] = reduce_once(multiply(divide_by_r(sums[i], m), job.factor, m), m.q);
  }
  out.store(global(job.out) + first);
}

}  // namespace

void launch_sums(cudaStream_t stream, int log_n, Table<SumJob> sums, Table<Products::Term> terms) {
  launch(sum_products, stream, sums.count << (log_n - kLogTile), kThreads, sums.rows, terms.rows,
         log_n);
}

}  // namespace fheaccel::cuda

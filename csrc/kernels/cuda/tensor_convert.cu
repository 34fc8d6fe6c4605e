// Base conversion's matrix product on tensor cores, exactly.
//
// A source's word is four bytes of a row of the left matrix, just as it lies in memory. The right
// matrix has 256^j times the conversion's entry for byte j, and is itself split into four matrices
// of bytes. Their four products are below 2^23, and are put together and reduced in registers: a
// GEMM that stored them would write four times as much as the result.
#include <cutlass/arch/mma.h>

#include "kernels/cuda/common.cuh"

namespace fheaccel::cuda {
namespace {

using Mma =
    cutlass::arch::Mma<cutlass::gemm::GemmShape<16, 8, 32>, 32, uint8_t, cutlass::layout::RowMajor,
                       uint8_t, cutlass::layout::ColumnMajor, int, cutlass::layout::RowMajor,
                       cutlass::arch::OpMultiplyAddSaturate>;
static_assert(Mma::Shape::kN == kGroupTargets && Mma::Shape::kK == 4 * kStepSources);

// Four lanes share some coefficients. Each has a quarter of the sources, and of the targets.
constexpr int kQuad = 4;
constexpr int kRuns = 2;  // of four coefficients, for each thread
constexpr int kRunStride = 32;
constexpr int kLogTile = 8;
constexpr int kThreads = (1 << kLogTile) / kRuns;
using Four = Run<4>;

template <class Fragment, class... Words>
__device__ __forceinline__ Fragment fragment(Words... words) {
  const Word registers[] = {words...};
  static_assert(sizeof registers == sizeof(Fragment));
  return reinterpret_cast<const Fragment&>(registers);
}

// Reads this lane's sources, and puts the quotient in the last place of the quad's last lane.
template <int kPlaces>
__device__ __forceinline__ void read_sources(Four (&y)[kRuns][kPlaces], const TensorSource* sources,
                                             Word first) {
  uint64_t weighted[kRuns][4] = {};
#pragma unroll
  for (int p = 0; p < kPlaces; ++p) {
    const TensorSource source = sources[p * kQuad + threadIdx.x % kQuad];
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      y[r][p] = source.limb ? Four::load(global(source.limb) + first + r * kRunStride) : Four{};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        weighted[r][i] = multiply_add(y[r][p][i], source.weight, weighted[r][i]);
      }
    }
  }
#pragma unroll
  for (int r = 0; r < kRuns; ++r) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint64_t sum = weighted[r][i];
      sum += __shfl_xor_sync(~0u, sum, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      if (threadIdx.x % kQuad == kQuad - 1) y[r][kPlaces - 1][i] = round_quotient(sum);
    }
  }
}

// Coefficients i and i + 1 of a run, for this lane's two targets.
template <int kPlaces>
__device__ __forceinline__ void convert_pair(Four (&z)[2], const Four (&y)[kPlaces],
                                             const Four (&entries)[kPlaces],
                                             const TensorTarget (&targets)[2], int i) {
  Mma::FragmentC bytes[4];
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    bytes[b].clear();
#pragma unroll
    for (int p = 0; p < kPlaces; p += 2) {
      Mma()(bytes[b], fragment<Mma::FragmentA>(y[p][i], y[p][i + 1], y[p + 1][i], y[p + 1][i + 1]),
            fragment<Mma::FragmentB>(entries[p][b], entries[p + 1][b]), bytes[b]);
    }
  }
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const Word low = bytes[0][c] + (bytes[1][c] << 8), high = bytes[2][c] + (bytes[3][c] << 8);
    const TensorTarget& target = targets[c % 2];
    z[c % 2][i + c / 2] =
        divide_by_r(multiply_add(high, 1 << 16, low), target.q, target.minus_inverse);
  }
}

template <int kSteps>
__global__ void __launch_bounds__(kThreads) tensor_convert(TensorTables tables, int log_tiles) {
  constexpr int kPlaces = 2 * kSteps;
  const Word lane = threadIdx.x % 32, index = job_index(log_tiles);
  const Word first = (tile_index(log_tiles) << kLogTile) + threadIdx.x / 32 * kRuns * kRunStride +
                     lane / kQuad * 4;
  const TensorJob job = global(tables.jobs.rows)[index];
  Four y[kRuns][kPlaces];
  read_sources(y, global(tables.sources.rows) + index * kSteps * kStepSources, first);

#pragma unroll 1
  for (int group = job.first_group; group < job.first_group + job.group_count; ++group) {
    const TensorTarget* own = global(tables.targets.rows) + group * kGroupTargets + lane % kQuad;
    const TensorTarget targets[] = {own[0], own[kQuad]};
    const TensorTile* tiles = global(tables.tiles.rows) + group * kSteps;
    Four entries[kPlaces];
#pragma unroll
    for (int p = 0; p < kPlaces; ++p) entries[p] = Four::load(tiles[p / 2].words[p % 2][lane]);
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      Four z[2];
      convert_pair(z, y[r], entries, targets, 0);
      convert_pair(z, y[r], entries, targets, 2);
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        if (targets[t].out) z[t].store(global(targets[t].out) + first + r * kRunStride);
      }
    }
  }
}

}  // namespace

void launch_tensor_conversions(cudaStream_t stream, int log_size, int steps, TensorTables tables) {
  const std::array<void (*)(TensorTables, int), kMaxSteps> kernels{
      tensor_convert<1>, tensor_convert<2>, tensor_convert<3>};
  const int log_tiles = log_size - kLogTile;
  launch(kernels.at(steps - 1), stream, tables.jobs.count << log_tiles, kThreads, tables,
         log_tiles);
}

}  // namespace fheaccel::cuda

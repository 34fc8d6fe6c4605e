// The NTT in two passes over a limb, seen as a matrix with rows of 256 words. The column pass does
// the butterflies between rows, and the row pass those within one. In each pass a thread does up to
// four stages on 16 words in registers, trades words through shared memory, and does four more.
//
// Butterflies are Harvey's: words stay below 4q going forward, and below 2q going back.
#include "kernels/cuda/common.cuh"

namespace fheaccel::cuda {
namespace {

constexpr int kWords = 16;  // for each thread
constexpr int kLogRow = 8;
constexpr int kLogTile = 12;  // words for each block, unless the limb is shorter
constexpr int kMaxThreads = (1 << kLogTile) / kWords;
using Words = Word[kWords];

enum Direction { kForward, kInverse };

__host__ __device__ constexpr int log_tile(int log_size) {
  return log_size < kLogTile ? log_size : kLogTile;
}

// The twiddles of the stage that splits 16 words into 2^kDepth groups.
template <int kDepth>
__device__ __forceinline__ Run<1 << kDepth> companions(const TransformJob& job, Word root) {
  const Word* first = global(job.twiddles) + twiddle_place(root << kDepth);
  if constexpr (kDepth < 3) {
    return Run<1 << kDepth>::load(first);
  } else {
    const auto low = Run<4>::load(first), high = Run<4>::load(first + twiddle_place(4));
    return {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
  }
}

// Going forward, words that are below 2q already are `reduced`.
template <Direction kDirection, int kDepth>
__device__ __forceinline__ void stage(Words& v, const TransformJob& job, Word root,
                                      bool reduced = false) {
  constexpr int kGroups = 1 << kDepth, kSpan = kWords / 2 >> kDepth;
  const Word two_q = 2 * job.q;
  const auto table = companions<kDepth>(job, root);
#pragma unroll
  for (int i = 0; i < kWords / 2; ++i) {
    const int group = i / kSpan;
    const Word companion = table[kDirection == kForward ? group : kGroups - 1 - group];
    const Factor twiddle{__umulhi(companion, job.q) + 1, companion};
    Word &x = v[i + group * kSpan], &y = v[i + group * kSpan + kSpan];
    if (kDirection == kForward) {
      const Word left = reduced ? x : reduce_once(x, two_q);
      const Word right = multiply(y, twiddle, job.minus_q);
      x = left + right;
      y = left - right + two_q;
    } else {
      const Word difference = y - x + two_q;
      x = reduce_once(x + y, two_q);
      y = multiply(difference, twiddle, job.minus_q);
    }
  }
}

// The inverse's last stage, with the factor, down to residues.
__device__ __forceinline__ void scaling_stage(Words& v, const TransformJob& job) {
#pragma unroll
  for (int i = 0; i < kWords / 2; ++i) {
    Word &x = v[i], &y = v[i + kWords / 2];
    const Word difference = y - x + 2 * job.q;
    x = reduce_once(multiply(x + y, job.factor, job.minus_q), job.q);
    y = reduce_once(multiply(difference, job.second_factor, job.minus_q), job.q);
  }
}

// v[j] is word `first + (j << low_bit)` of the limb. Does the stages for those four bits of the
// index, except for the top `skipped` of them.
template <Direction kDirection>
__device__ __forceinline__ void four_stages(Words& v, const TransformJob& job, int log_size,
                                            Word first, int low_bit, int skipped = 0) {
  const Word groups = 1 << (log_size - low_bit - 4), group = first >> (low_bit + 4);
  if (kDirection == kForward) {
    const Word root = groups + group;
    if (skipped < 1) stage<kForward, 0>(v, job, root);
    if (skipped < 2) stage<kForward, 1>(v, job, root);
    if (skipped < 3) stage<kForward, 2>(v, job, root);
    stage<kForward, 3>(v, job, root);
  } else {
    const Word root = 2 * groups - 1 - group;  // See twiddles.h.
    stage<kInverse, 3>(v, job, root);
    if (skipped < 3) stage<kInverse, 2>(v, job, root);
    if (skipped < 2) stage<kInverse, 1>(v, job, root);
    if (skipped < 1) stage<kInverse, 0>(v, job, root);
  }
}

__device__ __forceinline__ void gather(Words& v, const Word* from, int stride) {
#pragma unroll
  for (int j = 0; j < kWords; ++j) v[j] = from[j * stride];
}

__device__ __forceinline__ void scatter(const Words& v, Word* to, int stride) {
#pragma unroll
  for (int j = 0; j < kWords; ++j) to[j * stride] = v[j];
}

// A block's part of the column pass: all the rows, and as many columns as fill a tile. The outer
// stages are the limb's first four; the inner ones are the rest, down to neighbouring rows.
template <int kLogSize>
struct Columns {
  static constexpr int kLogTiles = kLogSize - log_tile(kLogSize);
  static constexpr int kWidth = 1 << (kLogRow - kLogTiles);
  static constexpr int kOuterBit = kLogSize - 4;
  static constexpr int kInnerSkipped = 4 - kLogTiles;
  // The tile is stored row by row. Where a warp spans two sets of 16 rows, padding parts them.
  static constexpr int kPadding = kWidth < 32 ? 16 : 0;
  static constexpr int kOuterStride = kMaxThreads + kPadding;
  static constexpr int kSharedWords = kWords * kOuterStride;

  const Word column = threadIdx.x % kWidth, row = threadIdx.x / kWidth;
  // The thread's first word for each set of stages: in the limb, and in shared memory.
  const Word outer = (row << kLogRow) + tile_index(kLogTiles) * kWidth + column;
  const Word inner = (row * kWords << kLogRow) + tile_index(kLogTiles) * kWidth + column;
  const Word outer_slot = threadIdx.x, inner_slot = row * (kWords * kWidth + kPadding) + column;
};

template <int kLogSize>
__global__ void __launch_bounds__(kMaxThreads) ntt_columns(const TransformJob* jobs) {
  using Tile = Columns<kLogSize>;
  const Tile tile;
  const TransformJob job = jobs[job_index(Tile::kLogTiles)];
  Words v;
  gather(v, global(job.in) + tile.outer, 1 << Tile::kOuterBit);
  stage<kForward, 0>(v, job, 1, true);
  four_stages<kForward>(v, job, kLogSize, 0, Tile::kOuterBit, 1);
  if (Tile::kLogTiles == 0) {
    scatter(v, global(job.out) + tile.outer, 1 << Tile::kOuterBit);
  } else {
    __shared__ Word shared[Tile::kSharedWords];
    scatter(v, shared + tile.outer_slot, Tile::kOuterStride);
    __syncthreads();
    gather(v, shared + tile.inner_slot, Tile::kWidth);
    four_stages<kForward>(v, job, kLogSize, tile.inner, kLogRow, Tile::kInnerSkipped);
    scatter(v, global(job.out) + tile.inner, 1 << kLogRow);
  }
}

template <int kLogSize>
__global__ void __launch_bounds__(kMaxThreads) inverse_ntt_columns(const TransformJob* jobs) {
  using Tile = Columns<kLogSize>;
  const Tile tile;
  const TransformJob job = jobs[job_index(Tile::kLogTiles)];
  Words v;
  if (Tile::kLogTiles == 0) {
    gather(v, global(job.out) + tile.outer, 1 << Tile::kOuterBit);
  } else {
    __shared__ Word shared[Tile::kSharedWords];
    gather(v, global(job.out) + tile.inner, 1 << kLogRow);
    four_stages<kInverse>(v, job, kLogSize, tile.inner, kLogRow, Tile::kInnerSkipped);
    scatter(v, shared + tile.inner_slot, Tile::kWidth);
    __syncthreads();
    gather(v, shared + tile.outer_slot, Tile::kOuterStride);
  }
  four_stages<kInverse>(v, job, kLogSize, 0, Tile::kOuterBit, 1);
  scaling_stage(v, job);
  scatter(v, global(job.out) + tile.outer, 1 << Tile::kOuterBit);
}

// Half a warp's part of the row pass: one row, as a 16 by 16 square. A thread holds a column of the
// square, which is how global memory is coalesced, or a line, for the last four stages.
class Square {
 public:
  // Both strides are chosen so that neither way through the square has a bank conflict.
  static constexpr int kLineStride = kWords + 4, kStride = kWords * kLineStride + 16;
  using Shared = Run<kMaxThreads / kWords * kStride>;

  __device__ __forceinline__ Square(Shared& shared, int log_size)
      : start((tile_index(log_size - log_tile(log_size)) << kLogTile) +
              (threadIdx.x / kWords << kLogRow)),
        lane(threadIdx.x % kWords),
        skipped(kLogTile - log_tile(log_size)),
        words_(shared.words + threadIdx.x / kWords * kStride) {}

  __device__ __forceinline__ void columns_to_lines(Words& v) const {
    scatter(v, words_ + lane, kLineStride);
    __syncwarp();
    gather(v, Run<kWords>::load(words_ + lane * kLineStride).words, 1);
  }

  __device__ __forceinline__ void lines_to_columns(Words& v) const {
    Run<kWords> line;
    scatter(v, line.words, 1);
    line.store(words_ + lane * kLineStride);
    __syncwarp();
    gather(v, words_ + lane, kLineStride);
  }

  const Word start, lane;
  const int skipped;  // In a short limb, the column pass's four stages reach into the rows.

 private:
  Word* const words_;
};

__global__ void __launch_bounds__(kMaxThreads) ntt_rows(const TransformJob* jobs, int log_size) {
  __shared__ Square::Shared shared;
  const Square square(shared, log_size);
  const TransformJob job = jobs[job_index(log_size - log_tile(log_size))];
  const Word first = square.start + square.lane;
  Words v;
  gather(v, global(job.out) + first, kWords);
  four_stages<kForward>(v, job, log_size, first, 4, square.skipped);
  square.columns_to_lines(v);
  four_stages<kForward>(v, job, log_size, square.start + square.lane * kWords, 0);
  square.lines_to_columns(v);
  if (job.factor.value == 1) {
#pragma unroll
    for (Word& word : v) word = reduce_once(word, 2 * job.q);
  } else {
#pragma unroll
    for (Word& word : v) word = multiply(word, job.factor, job.minus_q);
  }
  if (job.addend) {
    Words addend;
    gather(addend, global(job.addend) + first, kWords);
#pragma unroll
    for (int j = 0; j < kWords; ++j) {
      v[j] = reduce_once(v[j] + multiply(addend[j], job.second_factor, job.minus_q), 2 * job.q);
    }
  }
#pragma unroll
  for (Word& word : v) word = reduce_once(word, job.q);
  scatter(v, global(job.out) + first, kWords);
}

__global__ void __launch_bounds__(kMaxThreads)
    inverse_ntt_rows(const TransformJob* jobs, int log_size) {
  __shared__ Square::Shared shared;
  const Square square(shared, log_size);
  const TransformJob job = jobs[job_index(log_size - log_tile(log_size))];
  const Word first = square.start + square.lane;
  Words v;
  gather(v, global(job.in) + first, kWords);
  square.columns_to_lines(v);
  four_stages<kInverse>(v, job, log_size, square.start + square.lane * kWords, 0);
  square.lines_to_columns(v);
  four_stages<kInverse>(v, job, log_size, first, 4, square.skipped);
  scatter(v, global(job.out) + first, kWords);
}

using ColumnKernel = void (*)(const TransformJob*);

template <int kLogSize = kMinLogSize>
ColumnKernel column_kernel(Direction direction, int log_size) {
  if constexpr (kLogSize < kMaxLogSize) {
    if (log_size > kLogSize) return column_kernel<kLogSize + 1>(direction, log_size);
  }
  return direction == kForward ? ntt_columns<kLogSize> : inverse_ntt_columns<kLogSize>;
}

template <class Kernel, class... Arguments>
void launch_pass(Kernel kernel, cudaStream_t stream, int log_size, Table<TransformJob> jobs,
                 Arguments... arguments) {
  launch(kernel, stream, jobs.count << (log_size - log_tile(log_size)),
         (1 << log_tile(log_size)) / kWords, jobs.rows, arguments...);
}

}  // namespace

void launch_ntt(cudaStream_t stream, int log_size, Table<TransformJob> jobs) {
  launch_pass(column_kernel(kForward, log_size), stream, log_size, jobs);
  launch_pass(ntt_rows, stream, log_size, jobs, log_size);
}

void launch_inverse_ntt(cudaStream_t stream, int log_size, Table<TransformJob> jobs) {
  launch_pass(inverse_ntt_rows, stream, log_size, jobs, log_size);
  launch_pass(column_kernel(kInverse, log_size), stream, log_size, jobs);
}

}  // namespace fheaccel::cuda

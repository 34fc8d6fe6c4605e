// How a pass is written once for the CPU and CUDA.
//
// A pass cuts each job into tiles. A block, which is one CPU thread or one CUDA thread block, takes
// a tile through a small buffer in steps. The calls within a step are independent, and each step
// ends before the next starts. A Block has:
//
//   each(count, f)             a step of f(i) for i < count
//   each_lane(count, f)        a step of f(i, lane) for i < count and lane < kLanes
//   each_word(log_count, f)    the same, with i changing fastest
//   buffer                     the words of the buffer
//   at(i, lane)                the buffer as kLanes vectors side by side
//
// A pass has a kName, a tiling(), and a run(block, job, tile).
#pragma once

#include <cstddef>

#include "kernels/modular.h"

#ifdef __CUDACC__
#define FHEACCEL_IN_BLOCK __device__ __forceinline__
#else
#define FHEACCEL_IN_BLOCK inline __attribute__((always_inline))
#endif

namespace fheaccel::chips {

constexpr int kLogLanes = 3;  // One AVX2 register, or one sector of a GPU's memory.
constexpr Word kLanes = 1 << kLogLanes;
constexpr Word kMaxBufferWords = 8192;

struct Tiling {
  int log_tiles;  // For each job.
  Word buffer_words;
  Word width;  // The calls in a typical step.
};

// A limb as a matrix, stored by rows.
struct Shape {
  int log_rows, log_columns;

  Shape transposed() const { return {log_columns, log_rows}; }
  FHEACCEL_IN_BLOCK int log_size() const { return log_rows + log_columns; }

  // Tiles of kLanes whole rows or columns. A row has a spare word after it.
  Tiling by_rows() const {
    return {log_rows - kLogLanes, (kLanes << log_columns) + kLanes, kLanes / 2 << log_columns};
  }
  Tiling by_columns() const {
    return {log_columns - kLogLanes, kLanes << log_rows, kLanes / 2 << log_rows};
  }
};

// Working memory with a limb for each job.
struct Limbs {
  Word* first;
  size_t stride;

  FHEACCEL_IN_BLOCK Word* operator[](size_t job) const { return first + job * stride; }
};

// The lower index of the pair-th of the pairs (i, i + 2^log_gap).
FHEACCEL_IN_BLOCK Word lower_of_pair(Word pair, int log_gap) {
  return pair + (pair >> log_gap << log_gap);
}

// These four move the kLanes rows or columns from `first` on, one to a lane.
template <class Block>
FHEACCEL_IN_BLOCK void load_rows(Block block, const Word* matrix, Shape shape, Word first) {
  block.each_word(shape.log_columns, [=](Word i, Word lane) {
    block.at(i, lane) = (matrix + ((first + lane) << shape.log_columns))[i];
  });
}

template <class Block>
FHEACCEL_IN_BLOCK void store_rows(Block block, Word* matrix, Shape shape, Word first) {
  block.each_word(shape.log_columns, [=](Word i, Word lane) {
    (matrix + ((first + lane) << shape.log_columns))[i] = block.at(i, lane);
  });
}

template <class Block>
FHEACCEL_IN_BLOCK void load_columns(Block block, const Word* matrix, Shape shape, Word first) {
  block.each_lane(1 << shape.log_rows, [=](Word i, Word lane) {
    block.at(i, lane) = (matrix + (i << shape.log_columns) + first)[lane];
  });
}

template <class Block>
FHEACCEL_IN_BLOCK void store_columns(Block block, Word* matrix, Shape shape, Word first) {
  block.each_lane(1 << shape.log_rows, [=](Word i, Word lane) {
    (matrix + (i << shape.log_columns) + first)[lane] = block.at(i, lane);
  });
}

}  // namespace fheaccel::chips

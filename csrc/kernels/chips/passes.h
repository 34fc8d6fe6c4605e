// All the passes, and what runs them on a device.
#pragma once

#include <functional>
#include <variant>

#include "kernels/chips/cinnamon.h"
#include "kernels/chips/f1.h"
#include "kernels/chips/reed.h"

namespace fheaccel::chips {

// A conversion's addend, which every chip leaves to its vector units.
struct MultiplyAdd {
  static constexpr const char* kName = "multiply add";
  static constexpr Word kTile = 1 << kMinLogSize;

  // sum += factor * addend / R
  struct Job {
    Word* sum;
    const Word* addend;
    Field field;
    Word factor;
  };
  const Job* jobs;
  int log_size;

  Tiling tiling() const { return {log_size - kMinLogSize, 0, kTile}; }

  template <class Block>
  FHEACCEL_IN_BLOCK void run(Block block, Word index, Word tile) const {
    const Job job = jobs[index];
    Word* sum = job.sum + tile * kTile;
    const Word* addend = job.addend + tile * kTile;
    block.each(kTile, [=](size_t i) {
      sum[i] = job.field.add(sum[i], job.field.multiply(addend[i], job.factor));
    });
  }
};

using Pass = std::variant<f1::FirstNtt<false>, f1::FirstNtt<true>, f1::SecondNtt<false>,
                          f1::SecondNtt<true>, f1::Transpose, f1::PermuteColumns, f1::PermuteRows,
                          reed::ColumnNtt<false>, reed::ColumnNtt<true>, reed::RowNtt<false>,
                          reed::RowNtt<true>, reed::Automorphism, cinnamon::Convert, MultiplyAdd>;

// Runs every tile of a pass's first `jobs` jobs, in order with the back end's own calls.
using Launcher = std::function<void(const Pass& pass, size_t jobs)>;

// `inner` with the set of that name in place of some kernels. The default set is `inner` itself.
std::unique_ptr<Backend> with_kernels(const std::string& kernels, const RingShape& ring,
                                      std::unique_ptr<Backend> inner, Launcher launcher);

}  // namespace fheaccel::chips

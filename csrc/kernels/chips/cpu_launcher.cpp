// Runs passes on the CPU back end's threads. A step is a loop, which the compiler vectorises.
#include <algorithm>

#include "kernels/chips/chips.h"
#include "kernels/chips/passes.h"
#include "kernels/cpu/thread_pool.h"

#ifdef __clang__
#define FHEACCEL_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
// Unrolled first, a loop over the lanes would no longer be vectorised.
#define FHEACCEL_INDEPENDENT _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#endif

#ifdef FHEACCEL_X86
#define FHEACCEL_AVX2 __attribute__((target("avx2")))
#else
#define FHEACCEL_AVX2
#endif

namespace fheaccel::chips {
namespace {

constexpr int kLogTaskTiles = 2;

struct Block {
  Word* buffer;

  Word& at(size_t i, size_t lane) const { return buffer[i * kLanes + lane]; }

  template <class Step>
  void each(size_t count, Step step) const {
    FHEACCEL_INDEPENDENT
    for (size_t i = 0; i < count; ++i) step(i);
  }

  template <class Step>
  void each_lane(Word count, Step step) const {
    for (Word i = 0; i < count; ++i) {
      FHEACCEL_INDEPENDENT
      for (Word lane = 0; lane < kLanes; ++lane) step(i, lane);
    }
  }

  template <class Step>
  void each_word(int log_count, Step step) const {
    FHEACCEL_INDEPENDENT
    for (Word i = 0; i < Word{1} << log_count; ++i) {
#pragma GCC unroll 8
      for (Word lane = 0; lane < kLanes; ++lane) step(i, lane);
    }
  }
};

template <class Kind>
FHEACCEL_IN_BLOCK void run_tiles(const Kind pass, Word job, Word first, Word count) {
  alignas(64) Word buffer[kMaxBufferWords];
  for (Word tile = first; tile < first + count; ++tile) pass.run(Block{buffer}, job, tile);
}

// Flattened, so that the whole pass takes these instructions, and no shared function does.
template <class Kind>
__attribute__((flatten)) FHEACCEL_AVX2 void run_with_avx2(Kind pass, Word job, Word first,
                                                          Word count) {
  run_tiles(pass, job, first, count);
}

template <class Kind>
__attribute__((flatten)) void run_portably(Kind pass, Word job, Word first, Word count) {
  run_tiles(pass, job, first, count);
}

template <class Kind>
void launch(cpu::ThreadPool& threads, bool has_avx2, const Kind& pass, size_t jobs) {
  const int log_tiles = pass.tiling().log_tiles, log_share = std::min(log_tiles, kLogTaskTiles);
  const size_t tasks = size_t{1} << (log_tiles - log_share);
  const auto run = has_avx2 ? run_with_avx2<Kind> : run_portably<Kind>;
  threads.for_each(jobs * tasks,
                   [&](size_t i) { run(pass, i / tasks, i % tasks << log_share, 1 << log_share); });
}

}  // namespace

std::unique_ptr<Backend> on_cpu(const RingShape& ring, int threads,
                                const std::string& instruction_set, const std::string& kernels) {
  auto backend = make_cpu_backend(ring, threads, instruction_set);
  cpu::ThreadPool& pool = cpu::threads_of(*backend);
  const bool has_avx2 = instruction_set == "avx2" || instruction_set == "avx512";
  return with_kernels(
      kernels, ring, std::move(backend), [&pool, has_avx2](auto& pass, size_t jobs) {
        std::visit([&](const auto& kind) { launch(pool, has_avx2, kind, jobs); }, pass);
      });
}

}  // namespace fheaccel::chips

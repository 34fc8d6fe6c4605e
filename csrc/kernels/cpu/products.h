// Sums of products: across limbs for base conversion, and within a prime for everything else.
#pragma once

#include "kernels/cpu/lanes.h"

namespace fheaccel::cpu {
namespace {

// There are more streams than the hardware's prefetcher follows.
constexpr size_t kPrefetchWords = 128;
constexpr size_t kLineWords = 16;

void quotient(const Word* const* sources, const Word* weights, int count, int shift, Word* out,
              size_t begin, size_t end) {
  const WideVec half = WideVec{} + (uint64_t{1} << (shift - 1));
  for (size_t i = begin; i < end; i += kLanes) {
    Accumulator sum{half, half};
    for (int s = 0; s < count; ++s) {
      const Vec y = load(sources[s] + i), weight = broadcast(weights[s]);
      sum.add(y, odd_lanes(y), weight, weight);
    }
    store(out + i, upper_words(sum.even, sum.odd) >> (shift - 32));
  }
}

template <int kTargets>
void convert_to(const Word* const* sources, int count, const ConvertTarget* targets, size_t size) {
  for (size_t i = 0; i < size; i += kLanes) {
    Accumulator sums[kTargets];
    for (int s = 0, stop = Accumulator::kCapacity;; stop += Accumulator::kCapacity / 2) {
      for (const int last = stop < count ? stop : count; s < last; ++s) {
        __builtin_prefetch(sources[s] + i + kPrefetchWords / 2);
        const Vec y = load(sources[s] + i), odd_y = odd_lanes(y);
#pragma GCC unroll 4
        for (int t = 0; t < kTargets; ++t) {
          const Vec constant = broadcast(targets[t].row[s]);
          sums[t].add(y, odd_y, constant, constant);
        }
      }
      if (s == count) break;
#pragma GCC unroll 4
      for (int t = 0; t < kTargets; ++t) sums[t].fold(targets[t].prime->q);
    }
#pragma GCC unroll 4
    for (int t = 0; t < kTargets; ++t) store(targets[t].out + i, sums[t].reduce(*targets[t].prime));
  }
}

void convert(const Word* const* sources, int count, const ConvertTarget* targets, int target_count,
             size_t size) {
  constexpr decltype(&convert_to<1>) kByCount[kMaxConvertTargets] = {convert_to<1>, convert_to<2>,
                                                                     convert_to<3>, convert_to<4>};
  kByCount[target_count - 1](sources, count, targets, size);
}

// As many vectors as keep their sums in registers.
constexpr int kChunk = 4;
constexpr size_t kChunkWords = kChunk * kLanes;

FHEACCEL_INLINE void prefetch_chunk(const Word* from) {
  for (size_t i = 0; i < kChunkWords; i += kLineWords) __builtin_prefetch(from + i);
}

template <bool kPermuted>
FHEACCEL_INLINE Vec load_x(const ProductTerm& term, size_t i) {
  if constexpr (!kPermuted) return load(term.x + i);
  const Word source = term.permutation.sources[i / kLanes];
  return permute(load(term.x + (source & -kLanes)),
                 load(term.permutation.shuffles + source % kLanes * kLanes));
}

template <bool kPermuted, class LoadY>
FHEACCEL_INLINE void add_chunk(Accumulator* sums, const ProductTerm& term, size_t i, LoadY load_y) {
#pragma GCC unroll 4
  for (int v = 0; v < kChunk; ++v, i += kLanes) {
    const Vec x = load_x<kPermuted>(term, i), y = load_y(i);
    sums[v].add(x, odd_lanes(x), y, odd_lanes(y));
  }
}

template <bool kPermuted>
FHEACCEL_INLINE void add_term(Accumulator* sums, const ProductTerm& term, size_t i) {
  const Word* y = term.y;
  const int shift = term.y_shift;
  if constexpr (!kPermuted) prefetch_chunk(term.x + i + kPrefetchWords);
  if (shift == 0) {
    prefetch_chunk(y + i + kPrefetchWords);
    add_chunk<kPermuted>(sums, term, i, [&](size_t j) { return load(y + j); });
  } else if (kLanes >> shift <= 1) {
    add_chunk<kPermuted>(sums, term, i, [&](size_t j) { return broadcast(y[j >> shift]); });
  } else {
    prefetch_chunk(y + (i >> shift) + kPrefetchWords);
    const Vec runs = lane_numbers() >> shift;
    add_chunk<kPermuted>(sums, term, i,
                         [&](size_t j) { return permute(load(y + (j >> shift)), runs); });
  }
}

void sum_products(const Prime& shared_prime, const ProductTerm* terms, int count, Word factor,
                  Word* out, size_t begin, size_t end) {
  const Prime prime = shared_prime;
  const Vec q = broadcast(prime.q);
  const Multiplier scale = multiplier_for(to_montgomery(factor, prime.q), prime.q);
  for (size_t i = begin; i < end; i += kChunkWords) {
    Accumulator sums[kChunk];
    for (int t = 0; t < count; ++t) {
      if (Accumulator::is_full(t)) {
#pragma GCC unroll 4
        for (Accumulator& sum : sums) sum.fold(prime.q);
      }
      if (terms[t].permutation.sources) {
        add_term<true>(sums, terms[t], i);
      } else {
        add_term<false>(sums, terms[t], i);
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kChunk; ++v) {
      store(out + i + v * kLanes, reduce_once(multiply(sums[v].reduce(prime), scale, q), q));
    }
  }
}

}  // namespace
}  // namespace fheaccel::cpu

// Sums of products: across limbs for base conversion, and within a prime for everything else.
#pragma once

#include "kernels/cpu/lanes.h"

namespace fheaccel::cpu {
namespace {

constexpr size_t kLineWords = 16;

void estimate_quotients(const ConvertJob& job, size_t begin, size_t words, Word* quotients) {
  const WideVec half = WideVec{} + (uint64_t{1} << (kQuotientBits - 1));
  for (size_t i = 0; i < words; i += kLanes) {
    Accumulator sum{half, half};
    for (int s = 0; s < job.source_count; ++s) {
      const Word* source = job.sources[s] + begin + i;
      __builtin_prefetch(source + kPrefetchWords / 2);
      const Vec y = load(source), weight = broadcast(job.weights[s]);
      sum.add(y, odd_lanes(y), weight, weight);
    }
    store(quotients + i, upper_words(sum.even, sum.odd) >> (kQuotientBits - 32));
  }
}

template <int kTargets>
FHEACCEL_INLINE void add_column(Accumulator* sums, const ConvertTarget* targets, int column,
                                Vec y) {
  const Vec odd_y = odd_lanes(y);
#pragma GCC unroll 4
  for (int t = 0; t < kTargets; ++t) {
    const Vec constant = broadcast(targets[t].row[column]);
    sums[t].add(y, odd_y, constant, constant);
  }
}

template <int kTargets>
void convert_to(const ConvertJob& job, const ConvertTarget* targets, const Word* quotients,
                size_t begin, size_t words) {
  const Word* const* sources = job.sources;
  const int count = job.source_count;
  for (size_t i = begin; i < begin + words; i += kLanes) {
    Accumulator sums[kTargets];
    add_column<kTargets>(sums, targets, count, load(quotients + i - begin));
    for (int s = 0, stop = Accumulator::kCapacity - 1;; stop += Accumulator::kCapacity / 2) {
      for (const int last = stop < count ? stop : count; s < last; ++s) {
        __builtin_prefetch(sources[s] + i + 2 * kLineWords);
        add_column<kTargets>(sums, targets, s, load(sources[s] + i));
      }
      if (s == count) break;
#pragma GCC unroll 4
      for (int t = 0; t < kTargets; ++t) sums[t].fold(targets[t].prime->q);
    }
#pragma GCC unroll 4
    for (int t = 0; t < kTargets; ++t) {
      __builtin_prefetch(targets[t].out + i + kPrefetchWords);
      store(targets[t].out + i, sums[t].reduce(*targets[t].prime));
    }
  }
}

void convert(const ConvertJob& job, size_t begin, size_t words) {
  alignas(64) Word quotients[kConvertTileWords];
  estimate_quotients(job, begin, words, quotients);
  // Four targets' sums fit the registers.
  constexpr decltype(&convert_to<1>) kByCount[] = {convert_to<1>, convert_to<2>, convert_to<3>,
                                                   convert_to<4>};
  for (int first = 0; first < job.target_count; first += 4) {
    const int left = job.target_count - first;
    kByCount[left < 4 ? left - 1 : 3](job, job.targets + first, quotients, begin, words);
  }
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
  // Aligned chunks map to aligned chunks.
  const size_t ahead = i + kPrefetchWords;
  prefetch_chunk(term.x +
                 (kPermuted ? term.permutation.sources[ahead / kLanes] & -kChunkWords : ahead));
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

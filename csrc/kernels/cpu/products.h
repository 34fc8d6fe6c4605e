// Sums of products: across limbs for base conversion, and within a prime for everything else.
#pragma once

#include "kernels/cpu/lanes.h"

namespace fheaccel::cpu {
namespace {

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
FHEACCEL_INLINE void add_column(Accumulator* sums, const Word* const* rows, int column, Vec y) {
  const Vec odd_y = odd_lanes(y);
#pragma GCC unroll 4
  for (int t = 0; t < kTargets; ++t) {
    const Vec constant = broadcast(rows[t][column]);
    sums[t].add(y, odd_y, constant, constant);
  }
}

template <int kTargets>
void convert_to(const ConvertJob& job, const ConvertTarget* targets, const Word* quotients,
                size_t begin, size_t words) {
  const Word* const* sources = job.sources;
  const int count = job.source_count;
  // Copies, which no store to a limb can be suspected of changing.
  Modulus moduli[kTargets];
  const Word* rows[kTargets];
  Word* outs[kTargets];
  for (int t = 0; t < kTargets; ++t) {
    moduli[t] = Modulus(*targets[t].prime), rows[t] = targets[t].row, outs[t] = targets[t].out;
  }
  for (size_t i = begin; i < begin + words; i += kLanes) {
    Accumulator sums[kTargets];
    add_column<kTargets>(sums, rows, count, load(quotients + i - begin));
    for (int s = 0, stop = Accumulator::kCapacity - 1;; stop += Accumulator::kCapacity / 2) {
      for (const int last = stop < count ? stop : count; s < last; ++s) {
        __builtin_prefetch(sources[s] + i + 2 * kLineWords);
        add_column<kTargets>(sums, rows, s, load(sources[s] + i));
      }
      if (s == count) break;
#pragma GCC unroll 4
      for (int t = 0; t < kTargets; ++t) sums[t].fold(moduli[t]);
    }
#pragma GCC unroll 4
    for (int t = 0; t < kTargets; ++t) {
      store(outs[t] + i, sums[t].reduce(moduli[t], count + 1));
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

void take_digit(const Prime& prime, Digit digit, const Word* in, Word* out, size_t size) {
  const Vec q = broadcast(prime.q), offset = broadcast(digit_offset(prime.q));
  const Multiplier one = multiplier_for(1, prime.q);
  for (size_t i = 0; i < size; i += kLanes) {
    store(out + i, multiply(digit_of(load(in + i), digit) + offset, one, q));
  }
}

// As many vectors as keep their sums in registers.
constexpr int kChunk = 4;
constexpr size_t kChunkWords = kChunk * kLanes;

FHEACCEL_INLINE void prefetch_chunk(const Word* from) {
  for (size_t i = 0; i < kChunkWords; i += kLineWords) __builtin_prefetch(from + i);
}

// A vector, and its odd lanes in the even ones.
struct Operand {
  Vec whole, odd;
};

FHEACCEL_INLINE Operand in_lanes(Vec v) { return {v, odd_lanes(v)}; }
FHEACCEL_INLINE Operand in_runs(Vec v) { return {v, v}; }

template <bool kPermuted>
FHEACCEL_INLINE Operand load_x(const ProductTerm& term, size_t i) {
  if constexpr (!kPermuted) return in_lanes(load(term.x + i));
  const Word source = term.permutation.sources[i / kLanes];
  return in_lanes(permute(load(term.x + (source & -kLanes)),
                          load(term.permutation.shuffles + source % kLanes * kLanes)));
}

template <bool kPermuted, class LoadY>
FHEACCEL_INLINE void add_chunk(Accumulator* sums, const ProductTerm& term, size_t i, LoadY load_y) {
#pragma GCC unroll 4
  for (int v = 0; v < kChunk; ++v) {
    const Operand x = load_x<kPermuted>(term, i + v * kLanes), y = load_y(v * kLanes);
    sums[v].add(x.whole, x.odd, y.whole, y.odd);
  }
}

template <int kShift>
constexpr int run_source(int lane) {
  return (lane >> kShift) + (kHasHalves ? lane & 4 : 0);
}

// For a y whose words each stand for 2^kShift lanes.
template <bool kPermuted, int kShift>
FHEACCEL_INLINE void add_runs(Accumulator* sums, const ProductTerm& term, size_t i) {
  const Word* y = term.y + (i >> kShift);
  __builtin_prefetch(y + kPrefetchWords / 2);
  add_chunk<kPermuted>(sums, term, i, [&](size_t j) {
    if constexpr (kLanes >> kShift <= 1) return in_runs(broadcast(y[j >> kShift]));
    const Vec words = load_in_both_halves(y + (j >> kShift));
    return in_runs(shuffle<run_source<kShift>>(words, words));
  });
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
    prefetch_chunk(y + ahead);
    add_chunk<kPermuted>(sums, term, i, [&](size_t j) { return in_lanes(load(y + i + j)); });
  } else if (kChunkWords >> shift <= 1) {
    const Operand word = in_runs(broadcast(y[i >> shift]));
    add_chunk<kPermuted>(sums, term, i, [&](size_t) { return word; });
  } else if (shift == 1) {
    add_runs<kPermuted, 1>(sums, term, i);
  } else if (shift == 2) {
    add_runs<kPermuted, 2>(sums, term, i);
  } else if (shift == 3) {
    add_runs<kPermuted, 3>(sums, term, i);
  } else {
    add_chunk<kPermuted>(sums, term, i,
                         [&](size_t j) { return in_runs(broadcast(y[(i + j) >> shift])); });
  }
}

void sum_products(const Prime& prime, const ProductTerm* terms, int count, Word factor, Word* out,
                  size_t begin, size_t end) {
  const Modulus modulus(prime);
  const Vec q = modulus.q;
  const Multiplier scale = multiplier_for(to_montgomery(factor, prime.q), prime.q);
  for (size_t i = begin; i < end; i += kChunkWords) {
    Accumulator sums[kChunk];
    for (int t = 0; t < count; ++t) {
      if (Accumulator::is_full(t)) {
#pragma GCC unroll 4
        for (Accumulator& sum : sums) sum.fold(modulus);
      }
      if (terms[t].permutation.sources) {
        add_term<true>(sums, terms[t], i);
      } else {
        add_term<false>(sums, terms[t], i);
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kChunk; ++v) {
      store(out + i + v * kLanes,
            reduce_once(multiply(sums[v].reduce(modulus, count), scale, q), q));
    }
  }
}

}  // namespace
}  // namespace fheaccel::cpu

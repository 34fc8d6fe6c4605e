// Divides each call into tasks for the threads, in an order that keeps shared operands in cache.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "kernels/backend.h"
#include "kernels/cpu/limb_kernels.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/twiddles.h"

namespace fheaccel {
namespace cpu {
namespace {

constexpr size_t kTileWords = 4096;
// A constant is a limb whose one word repeats throughout.
constexpr int kConstantShift = kMaxLogSize;

struct InstructionSet {
  std::string name;
  const LimbKernels* kernels;
};

std::vector<InstructionSet> supported_instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef FHEACCEL_X86
  if (__builtin_cpu_supports("avx512f")) sets.push_back({"avx512", &kAvx512});
  if (__builtin_cpu_supports("avx2")) sets.push_back({"avx2", &kAvx2});
#endif
  sets.push_back({"portable", &kPortable});
  sets.push_back({"portable16", &kPortable16});
  return sets;
}

struct PermutationTables {
  std::vector<Word> sources, shuffles;

  PermutationTables(Word galois, int log_n, Word lanes)
      : sources((Word{1} << log_n) / lanes), shuffles(lanes * lanes) {
    // Where a vector's first word comes from decides the order of the others.
    std::vector<bool> known(lanes);
    for (Word v = 0; v < sources.size(); ++v) {
      sources[v] = automorphism_source(v * lanes, galois, log_n);
      const Word row = sources[v] % lanes;
      for (Word lane = 0; lane < lanes && !known[row]; ++lane) {
        shuffles[row * lanes + lane] = automorphism_source(v * lanes + lane, galois, log_n) % lanes;
      }
      known[row] = true;
    }
  }
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(const RingShape& ring, int threads, InstructionSet set)
      : log_n_(ring.log_n),
        n_(size_t{1} << log_n_),
        set_name_(set.name),
        kernels_(*set.kernels),
        threads_(threads),
        primes_(ring.primes.size()),
        tables_(ring.primes.size()),
        ones_(n_, 1) {
    for (size_t i = 0; i < primes_.size(); ++i) {
      primes_[i] = {ring.primes[i], montgomery_inverse(ring.primes[i]), nullptr, nullptr};
    }
  }

  std::string device() const override { return "cpu"; }

  std::string description() const override {
    const int threads = threads_.size();
    return set_name_ + ", " + std::to_string(threads) + (threads == 1 ? " thread" : " threads");
  }

  void* allocate(size_t bytes) override {
    void* slab = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (slab == MAP_FAILED) throw DeviceFailure("out of memory; free some, or use fewer keys");
#ifdef MADV_HUGEPAGE
    madvise(slab, bytes, MADV_HUGEPAGE);
#endif
    return slab;
  }

  void release(void* slab, size_t bytes) noexcept override { munmap(slab, bytes); }

  void upload(Word* to, const Word* host, size_t words) override { std::copy_n(host, words, to); }

  void download(Word* host, const Word* from, size_t words) override {
    std::copy_n(from, words, host);
  }

  void synchronize() override {}

  void ntt(int log_size, const std::vector<Transform>& limbs) override {
    for (const Transform& limb : limbs) prepare_twiddles(limb.prime);
    threads_.for_each(limbs.size(), [&](size_t i) {
      const Transform& limb = limbs[i];
      const Prime& prime = primes_[limb.prime];
      kernels_.ntt(prime, log_size, limb.in, limb.out, nullptr, 0);
      if (limb.factor == 1) return;
      const ProductTerm copy{limb.out, ones_.data(), {}, kConstantShift};
      kernels_.sum_products(prime, &copy, 1, limb.factor, limb.out, 0, size_t{1} << log_size);
    });
  }

  void inverse_ntt(int log_size, const std::vector<Transform>& limbs) override {
    for (const Transform& limb : limbs) prepare_twiddles(limb.prime);
    threads_.for_each(limbs.size(), [&](size_t i) {
      const Transform& limb = limbs[i];
      kernels_.inverse_ntt(primes_[limb.prime], log_size, limb.in, limb.out, limb.factor);
    });
  }

  void convert(int log_size, const std::vector<Conversion>& conversions) override {
    const size_t size = size_t{1} << log_size;
    const std::vector<std::vector<const Word*>> sources = with_quotients(conversions, size);

    // A task reads the sources once for a few targets, and transforms those while they are warm.
    struct Task {
      size_t conversion, first, count;
    };
    std::vector<Task> tasks;
    std::vector<std::vector<Word>> matrices;
    size_t remaining = 0;
    for (const Conversion& conversion : conversions) remaining += conversion.targets.size();
    for (size_t c = 0; c < conversions.size(); ++c) {
      const std::vector<Conversion::Target>& targets = conversions[c].targets;
      for (const Conversion::Target& target : targets) prepare_twiddles(target.prime);
      matrices.push_back(montgomery_matrix(conversions[c]));
      for (size_t first = 0, count; first < targets.size(); first += count, remaining -= count) {
        // Tasks shrink towards the end, so that the threads finish together.
        const size_t share = std::clamp<size_t>(remaining / threads_.size(), 1, kMaxConvertTargets);
        count = std::min(share, targets.size() - first);
        tasks.push_back({c, first, count});
      }
    }
    threads_.for_each(tasks.size(), [&](size_t i) {
      const auto [c, first, count] = tasks[i];
      const Conversion::Target* targets = &conversions[c].targets[first];
      ConvertTarget group[kMaxConvertTargets]{};
      for (size_t t = 0; t < count; ++t) {
        group[t] = {targets[t].out, &primes_[targets[t].prime],
                    &matrices[c][(first + t) * sources[c].size()]};
      }
      kernels_.convert(sources[c].data(), sources[c].size(), group, count, size);
      for (size_t t = 0; t < count; ++t) {
        kernels_.ntt(*group[t].prime, log_size, group[t].out, group[t].out, targets[t].addend,
                     targets[t].addend_factor);
      }
    });
  }

  void sum_products(const Products& products) override {
    std::vector<ProductTerm> terms;
    terms.reserve(products.terms.size());
    for (const Products::Term& term : products.terms) {
      terms.push_back({term.x ? term.x : ones_.data(), term.y ? term.y : &term.constant,
                       permutation(term.galois), term.y ? term.y_shift : kConstantShift});
    }
    const std::vector<Products::Sum>& sums = products.sums;
    std::vector<size_t> starts;
    for (size_t s = 0; s < sums.size(); ++s) {
      if (s == 0 || sums[s].prime != sums[s - 1].prime) starts.push_back(s);
    }
    starts.push_back(sums.size());

    // A task takes one tile through all the sums of one prime.
    const size_t tile = std::min(n_, kTileWords), tiles = n_ / tile;
    threads_.for_each((starts.size() - 1) * tiles, [&](size_t i) {
      const size_t begin = i % tiles * tile;
      for (size_t s = starts[i / tiles]; s < starts[i / tiles + 1]; ++s) {
        kernels_.sum_products(primes_[sums[s].prime], terms.data() + sums[s].first_term,
                              sums[s].term_count, sums[s].factor, sums[s].out, begin, begin + tile);
      }
    });
  }

  void sample_uniform(const Seed& seed, const std::vector<UniformLimb>& limbs) override {
    threads_.for_each(limbs.size(), [&](size_t i) {
      const Word q = primes_[limbs[i].prime].q;
      kernels_.sample_uniform(seed, {{limbs[i].stream, q, 0}}, q, limbs[i].out, n_);
    });
  }

  void sample_small(const Seed& seed, const std::vector<uint64_t>& thresholds, Word* out) override {
    kernels_.sample_small(seed, {{0, 0, 1}}, thresholds.data(), thresholds.size(), out, n_);
  }

 private:
  // On first use, since a client touches few of the primes.
  void prepare_twiddles(int index) {
    Prime& prime = primes_[index];
    if (prime.twiddles) return;
    std::vector<Word>& table = tables_[index];
    table = twiddle_table(prime.q, log_n_);
    table.resize(2 * n_ + kMaxLanes);
    for (size_t i = 0; i < n_; ++i) table[n_ + i] = shoup_companion(table[i], prime.q);
    prime.twiddles = table.data();
    prime.companions = table.data() + n_;
  }

  Permutation permutation(Word galois) {
    if (galois == 1) return {};
    const auto& tables = permutations_.try_emplace(galois, galois, log_n_, kernels_.lanes).first;
    return {tables->second.sources.data(), tables->second.shuffles.data()};
  }

  // Each conversion's sources, followed by its quotient as one more.
  std::vector<std::vector<const Word*>> with_quotients(const std::vector<Conversion>& conversions,
                                                       size_t size) {
    if (quotients_.size() < conversions.size() * size) quotients_.resize(conversions.size() * size);
    std::vector<std::vector<const Word*>> sources(conversions.size());
    std::vector<std::vector<Word>> weights(conversions.size());
    for (size_t c = 0; c < conversions.size(); ++c) {
      for (const Conversion::Source& source : conversions[c].sources) {
        sources[c].push_back(source.limb);
        weights[c].push_back(source.weight);
      }
      sources[c].push_back(&quotients_[c * size]);
    }
    const size_t tile = std::min(size, kTileWords), tiles = size / tile;
    threads_.for_each(conversions.size() * tiles, [&](size_t i) {
      const size_t c = i / tiles, begin = i % tiles * tile;
      kernels_.quotient(sources[c].data(), weights[c].data(), weights[c].size(), kQuotientBits,
                        &quotients_[c * size], begin, begin + tile);
    });
    return sources;
  }

  std::vector<Word> montgomery_matrix(const Conversion& conversion) const {
    std::vector<Word> matrix = conversion.matrix;
    const size_t columns = conversion.sources.size() + 1;
    for (size_t i = 0; i < matrix.size(); ++i) {
      matrix[i] = to_montgomery(matrix[i], primes_[conversion.targets[i / columns].prime].q);
    }
    return matrix;
  }

  const int log_n_;
  const size_t n_;
  const std::string set_name_;
  const LimbKernels& kernels_;
  ThreadPool threads_;
  std::vector<Prime> primes_;
  std::vector<std::vector<Word>> tables_;
  std::map<Word, PermutationTables> permutations_;
  std::vector<Word> ones_, quotients_;
};

}  // namespace
}  // namespace cpu

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const auto& set : cpu::supported_instruction_sets()) names.push_back(set.name);
  return names;
}

std::unique_ptr<Backend> make_cpu_backend(const RingShape& ring, int threads,
                                          const std::string& instruction_set) {
  for (const auto& set : cpu::supported_instruction_sets()) {
    if (set.name == instruction_set) return std::make_unique<cpu::CpuBackend>(ring, threads, set);
  }
  throw DeviceFailure("this processor does not run the instruction set '" + instruction_set + "'");
}

}  // namespace fheaccel

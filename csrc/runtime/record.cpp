#include "runtime/record.h"

#include <algorithm>

#include "kernels/matrix_product.h"

namespace fheaccel {
namespace {

thread_local Record* recording = nullptr;

}  // namespace

Record::Record(RingPtr ring, bool with_tape)
    : ForwardingBackend(ring->backend()),
      ring_(std::move(ring)),
      with_tape_(with_tape),
      clock_(ring_->computes() ? inner().clock() : nullptr) {
  tape_.primes = ring_->primes();
}

Record::~Record() { pause(); }

Record* Record::of(const Ring& ring) {
  return recording && recording->ring_.get() == &ring ? recording : nullptr;
}

void Record::resume() { recording = this; }

void Record::pause() {
  if (recording == this) recording = nullptr;
}

Kernel& Record::open(KernelKind kind, int log_size) {
  Kernel& kernel = kernels_.emplace_back();
  kernel.kind = static_cast<int32_t>(kind);
  kernel.step = step_;
  kernel.log_size = log_size;
  const size_t start = mark();
  spans_.emplace_back(start, start);
  return kernel;
}

size_t Record::mark() {
  if (clock_) clock_->mark();
  return marks_++;
}

const std::vector<Kernel>& Record::kernels() {
  if (!clock_) return kernels_;
  const std::vector<double>& marks = clock_->read();
  for (size_t i = 0; i < kernels_.size(); ++i) {
    kernels_[i].start = marks[spans_[i].first];
    kernels_[i].seconds = marks[spans_[i].second] - kernels_[i].start;
  }
  return kernels_;
}

template <class Entry>
void Record::append(Entry entry) {
  if (with_tape_) tape_.entries.push_back(std::move(entry));
}

LimbId Record::write(const Word* limb, int prime, int log_size, Origin origin) {
  const LimbId name = tape_.limbs.size();
  if (with_tape_) tape_.limbs.push_back({Role::kCiphertext, log_size, prime});
  contents_[limb] = {name, origin};
  return name;
}

Record::Content& Record::content(const Word* limb) {
  if (const auto found = contents_.find(limb); found != contents_.end()) return found->second;
  write(limb, -1, ring_->log_n());
  return contents_[limb];
}

LimbId Record::read(const Word* limb, int prime, int log_size, Role role) {
  if (!limb) return kNoLimb;
  Content& held = content(limb);
  if (with_tape_ && prime >= 0) tape_.limbs[held.name] = {role, log_size, prime};
  const int32_t index = kernels_.size() - 1;
  if (held.last_kernel == index) return held.name;
  Kernel& kernel = kernels_.back();
  const int64_t words = int64_t{1} << log_size;
  const bool is_fresh = held.last_step != step_, is_new = held.last_step < 0;
  kernel.words_read += words;
  if (role == Role::kPlaintext) {
    kernel.plaintext_words += words;
    kernel.plaintext_limbs += 1;
    kernel.fresh_plaintext_limbs += is_fresh;
    kernel.new_plaintext_limbs += is_new;
  } else if (role != Role::kCiphertext) {
    kernel.key_limbs += 1;
    kernel.fresh_key_limbs += is_fresh;
    kernel.new_key_limbs += is_new;
  }
  held.last_kernel = index;
  held.last_step = step_;
  return held.name;
}

std::vector<LimbId> Record::names(const Poly& poly) {
  std::vector<LimbId> limbs;
  for (int prime : poly.basis()) {
    limbs.push_back(content(poly.limb(prime)).name);
    if (with_tape_) tape_.limbs[limbs.back()].prime = prime;
  }
  return limbs;
}

void Record::add_result(const Poly& poly) {
  for (LimbId limb : names(poly)) tape_.results.push_back(limb);
}

void Record::upload(Word* to, const Word* host, size_t words) {
  write(to, -1, ring_->log_n(), Origin::kHost);
  inner().upload(to, host, words);
}

// A kernel's time starts after the counting.
void Record::run(Call call) {
  std::visit([this](auto& kernel) { note(kernel); }, call);
  const size_t start = mark();
  inner().run(std::move(call));
  spans_.back() = {start, mark()};
}

void Record::note(TransformCall& call) {
  const auto& [inverse, log_size, limbs] = call;
  open(inverse ? KernelKind::kInverseNtt : KernelKind::kNtt, log_size).limbs = limbs.size();
  for (const auto& [in, out, prime, factor] : limbs) {
    append(
        Tape::Transform{inverse, read(in, prime, log_size), write(out, prime, log_size), factor});
  }
}

void Record::note(ConvertCall& call) {
  const auto& [log_size, conversions] = call;
  const auto is_encoding = [&](const Conversion& conversion) {
    return content(conversion.sources.at(0).limb).origin == Origin::kHost;
  };
  const bool encodes = std::all_of(conversions.begin(), conversions.end(), is_encoding);
  Kernel& kernel = open(encodes ? KernelKind::kEncode : KernelKind::kConvert, log_size);
  for (const Conversion& conversion : conversions) {
    kernel.limbs += conversion.targets.size();
    if (encodes) {
      ++kernel.encoded;
      // To a chip, plaintexts are given. And only their values say how many sources they have.
      for (const auto& target : conversion.targets) write(target.out, target.prime, log_size);
    } else {
      note_conversion(conversion, kernel);
    }
  }
}

void Record::note_conversion(const Conversion& conversion, Kernel& kernel) {
  const size_t sources = conversion.sources.size(), targets = conversion.targets.size();
  kernel.terms += sources * targets;
  if (sources > 1) {
    kernel.converted += targets;
    kernel.sources += sources;
  }
  Tape::Conversion entry;
  for (const auto& source : conversion.sources) {
    entry.sources.push_back(read(source.limb, -1, kernel.log_size));
  }
  auto row = conversion.matrix.begin();
  for (const auto& [out, prime, addend, addend_factor] : conversion.targets) {
    kernel.additions += addend != nullptr;
    kernel.multiplications += addend && addend_factor != 1;
    entry.targets.push_back({write(out, prime, kernel.log_size),
                             read(addend, prime, kernel.log_size),
                             addend_factor,
                             {row, row + sources}});
    row += sources + 1;
  }
  append(std::move(entry));
}

void Record::note(Products& products) {
  Kernel& kernel = open(KernelKind::kProducts, ring_->log_n());
  kernel.limbs = products.sums.size();
  kernel.terms = products.terms.size();
  const std::vector<size_t> starts = prime_starts(products);
  if (starts.size() > 1 && as_matrix_product(products, starts[0], starts[1])) {
    kernel.matrix_terms = kernel.terms;
  }
  std::vector<Tape::Sums> entries;
  for (const auto& [out, prime, factor, first, count] : products.sums) {
    if (entries.empty() || entries.back().prime != prime) entries.push_back({prime, {}});
    Tape::Sums::Sum sum{write(out, prime, kernel.log_size), factor, {}};
    for (int t = first; t < first + count; ++t) {
      sum.terms.push_back(note_term(products.terms[t], prime, kernel));
    }
    kernel.multiplications += factor != 1 && count > 0;
    kernel.additions -= count > 0;
    entries.back().sums.push_back(std::move(sum));
  }
  std::vector<std::pair<const Word*, Word>> permuted;
  for (const Products::Term& term : products.terms) {
    if (term.x && term.galois != 1) permuted.emplace_back(term.x, term.galois);
  }
  std::sort(permuted.begin(), permuted.end());
  kernel.automorphisms = std::unique(permuted.begin(), permuted.end()) - permuted.begin();
  for (Tape::Sums& entry : entries) append(std::move(entry));
}

Tape::Sums::Term Record::note_term(const Products::Term& term, int prime, Kernel& kernel) {
  kernel.multiplications += term.x && (term.y || term.constant != 1);
  // What an aggregation brings is added on its way, where a network can do so.
  kernel.additions += !term.x || content(term.x).origin != Origin::kAggregate;
  return {read(term.x, prime, kernel.log_size),
          read(term.y, prime, kernel.log_size - term.y_shift, term.y_role), term.galois,
          term.constant};
}

void Record::note(SmallCall& call) {
  open(KernelKind::kSample, ring_->log_n()).limbs = 1;
  write(call.out, -1, ring_->log_n(), Origin::kHost);
}

// To a chip, what any other kernel writes is given, as a sample is.
template <class Other>
void Record::note(Other& call) {
  Kernel& kernel = open(KernelKind::kSample, ring_->log_n());
  each_limb(call, [&](const Word* limb, int prime, Access access) {
    kernel.limbs += access == Access::kWrite;
    access == Access::kWrite ? write(limb, prime, kernel.log_size)
                             : read(limb, prime, kernel.log_size);
  });
}

std::function<void()> Record::note_collective(Collective kind, const std::vector<Message>& sends,
                                              const std::vector<Message>& receives) {
  const int log_n = ring_->log_n();
  Kernel& kernel = open(KernelKind(int(KernelKind::kFirstCollective) + int(kind)), log_n);
  kernel.peers = std::max(sends.size(), receives.size());
  Tape::Exchange entry{kind, {}, {}};
  for (const auto& [peer, limbs] : sends) {
    kernel.limbs += limbs.size();
    auto& names = entry.sends.emplace_back(Tape::Exchange::Message{peer, {}}).limbs;
    for (const Word* limb : limbs) names.push_back(read(limb, -1, log_n));
  }
  const Origin origin = kind == Collective::kAggregate ? Origin::kAggregate : Origin::kKernel;
  for (const auto& [peer, limbs] : receives) {
    kernel.received += limbs.size();
    auto& names = entry.receives.emplace_back(Tape::Exchange::Message{peer, {}}).limbs;
    for (const Word* limb : limbs) names.push_back(write(limb, -1, log_n, origin));
  }
  append(std::move(entry));
  return [this, index = spans_.size() - 1] { spans_[index].second = mark(); };
}

}  // namespace fheaccel

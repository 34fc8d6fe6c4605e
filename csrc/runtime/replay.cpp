#include "runtime/replay.h"

#include <utility>

namespace fheaccel {
namespace {

// Counting the extra bytes visits every constant, so a capture does it only this often.
constexpr size_t kBytesBetweenChecks = size_t{64} << 20;

thread_local Replay* under_capture = nullptr;

void add_copy(Products& copies, Word* to, const Word* from, int prime) {
  copies.sums.push_back({to, prime, 1, static_cast<int>(copies.terms.size()), from != nullptr});
  if (from) copies.terms.push_back({from, nullptr, 1, 1, 0});
}

Word* limb_or_null(const Poly& poly, int prime) {
  return poly.vanishes_at(prime) ? nullptr : poly.limb(prime);
}

}  // namespace

Replay::Constants::Constants() : interrupted_(std::exchange(under_capture, nullptr)) {}

Replay::Constants::~Constants() { under_capture = interrupted_; }

Replay::Port::Port(const Poly& poly) : basis(poly.basis()) {
  for (int prime : basis) limbs.push_back(limb_or_null(poly, prime));
}

Replay::Replay(RingPtr ring, const Polys& examples, const Computation& computation, size_t budget)
    : ForwardingBackend(ring->backend()),
      ring_(std::move(ring)),
      scratch_(ring_->scratch()),
      budget_(budget) {
  {
    const Constants restore_on_exit;
    under_capture = this;
    Polys inputs;
    for (const Poly& example : examples) {
      inputs_.emplace_back(inputs.emplace_back(ring_, ring_->log_n(), example.basis()));
    }
    for (const Poly& result : computation(inputs)) {
      result.require(ring_, ring_->log_n());
      results_.emplace_back(result);
    }
  }
  graph_ = ring_->kernels()->capture(std::move(calls_));
  require_budget();
}

Replay::Polys Replay::run(const Polys& inputs) const {
  if (inputs.size() != inputs_.size()) throw std::invalid_argument("a replay has other inputs");
  Products copies_in, copies_out;
  for (size_t i = 0; i < inputs.size(); ++i) {
    inputs[i].require(ring_, ring_->log_n());
    const auto& [basis, limbs] = inputs_[i];
    for (size_t j = 0; j < basis.size(); ++j) {
      add_copy(copies_in, limbs[j], limb_or_null(inputs[i], basis[j]), basis[j]);
    }
  }
  Polys results;
  for (const auto& [basis, limbs] : results_) {
    Poly& result = results.emplace_back(ring_, ring_->log_n());
    for (size_t j = 0; j < basis.size(); ++j) {
      add_copy(copies_out, result.add_limb(basis[j]), limbs[j], basis[j]);
    }
  }
  // One turn at the ring for all three, or another thread's replay could overwrite the scratch.
  const Ring::Kernels kernels = ring_->kernels();
  if (kernels.backend != &inner()) throw std::logic_error("a replay cannot be recorded");
  kernels->sum_products(copies_in);
  graph_.launch();
  kernels->sum_products(copies_out);
  return results;
}

size_t Replay::extra_bytes() const {
  size_t bytes = graph_.bytes;
  for (const auto& [address, constant] : constants_) {
    if (constant.limb.use_count() == 1) bytes += constant.bytes;
  }
  return bytes;
}

Replay* Replay::capturing(const Ring& ring) {
  return under_capture && under_capture->ring_.get() == &ring ? under_capture : nullptr;
}

void Replay::note_use(const std::shared_ptr<Word>& limb, int log_size) {
  if (constants_.count(limb.get()) || scratch_->owns(limb.get())) return;
  const size_t bytes = sizeof(Word) << log_size;
  constants_.emplace(limb.get(), Constant{limb, bytes});
  if ((unchecked_bytes_ += bytes) >= kBytesBetweenChecks) {
    unchecked_bytes_ = 0;
    require_budget();
  }
}

void Replay::require_budget() const {
  if (extra_bytes() > budget_) throw DeviceFailure("a replay needs more memory than it may have");
}

void Replay::refuse() { throw std::logic_error("a captured computation cannot reach the host"); }

void Replay::ntt(int log_size, const std::vector<Transform>& limbs) {
  calls_.push_back([=](Backend& backend) { backend.ntt(log_size, limbs); });
}

void Replay::inverse_ntt(int log_size, const std::vector<Transform>& limbs) {
  calls_.push_back([=](Backend& backend) { backend.inverse_ntt(log_size, limbs); });
}

void Replay::convert(int log_size, const std::vector<Conversion>& conversions) {
  calls_.push_back([=](Backend& backend) { backend.convert(log_size, conversions); });
}

void Replay::sum_products(const Products& products) {
  calls_.push_back([=](Backend& backend) { backend.sum_products(products); });
}

}  // namespace fheaccel

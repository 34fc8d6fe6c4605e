#include "runtime/ring.h"

#include <algorithm>

#include "runtime/interrupt.h"
#include "runtime/record.h"
#include "runtime/replay.h"

namespace fheaccel {
namespace {

constexpr int kEagerPolls = 1000;

bool is_prime(Word q) {
  for (Word divisor = 2; divisor * divisor <= q; ++divisor) {
    if (q % divisor == 0) return false;
  }
  return q > 1;
}

}  // namespace

bool contains(const Basis& basis, int prime) {
  return std::find(basis.begin(), basis.end(), prime) != basis.end();
}

Basis joined(Basis basis, const Basis& more) {
  basis.insert(basis.end(), more.begin(), more.end());
  return basis;
}

Basis without(Basis basis, const Basis& excluded) {
  const auto is_excluded = [&](int prime) { return contains(excluded, prime); };
  basis.erase(std::remove_if(basis.begin(), basis.end(), is_excluded), basis.end());
  return basis;
}

Word Integer::modulo(Word q) const {
  uint64_t residue = 0;
  for (size_t i = magnitude.size(); i-- > 0;) residue = (residue << 32 | magnitude[i]) % q;
  return negative && residue != 0 ? q - residue : residue;
}

RingShape Ring::validated(RingShape shape) {
  if (shape.log_n < kMinLogSize || shape.log_n > kMaxLogSize) {
    throw std::invalid_argument("ring degrees run from 2^10 to 2^16");
  }
  for (Word q : shape.primes) {
    // Below 2^24, a prime's weight in a conversion's quotient would not fit a word.
    if (q >> (kQuotientBits - 32) == 0 || q > kWordMask || q % (2u << shape.log_n) != 1 ||
        !is_prime(q) || std::count(shape.primes.begin(), shape.primes.end(), q) > 1) {
      throw std::invalid_argument("moduli must be distinct primes in (2^24, 2^30), 1 modulo 2N");
    }
  }
  return shape;
}

Ring::Ring(RingShape shape)
    : shape_(std::move(shape)),
      backend_(make_trace_backend()),
      pool_(std::make_shared<Pool>(backend_)),
      computes_(false) {
  if (log_n() < kMinLogSize || log_n() > kMaxTracedLogSize) {
    throw std::invalid_argument("traced ring degrees run from 2^10 to 2^20");
  }
}

Ring::Ring(const Ring& outer, Vault)
    : shape_(outer.shape_),
      backend_(outer.backend_),
      pool_(std::make_shared<Pool>(backend_, Pool::Freed::kWiped)),
      is_vault_(true),
      mutex_(outer.mutex_) {}

Pool& Ring::pool() const {
  const Replay* replay = Replay::capturing(*this);
  return replay ? replay->scratch() : *pool_;
}

std::shared_ptr<Pool> Ring::scratch() const {
  const std::lock_guard lock(*mutex_);
  std::shared_ptr<Pool> pool = scratch_.lock();
  if (!pool) scratch_ = pool = std::make_shared<Pool>(backend_, Pool::Freed::kReplayed);
  return pool;
}

RingPtr Ring::vault() {
  if (is_vault_ || device() != "cpu") return shared_from_this();
  const std::lock_guard lock(*mutex_);
  if (!vault_) vault_.reset(new Ring(*this, Vault{}));
  return vault_;
}

size_t Ring::reserved_bytes() const {
  return pool_->reserved_bytes() + scratch()->reserved_bytes();
}

Ring::Kernels Ring::kernels() const {
  check_interrupt();
  if (Replay* replay = Replay::capturing(*this)) return {{}, &replay->calls()};
  Record* record = Record::of(*this);
  std::unique_lock lock(*mutex_);
  backend_->keep_secrets(is_vault_);
  return {std::move(lock), record ? record : backend_.get()};
}

void Ring::Fence::wait() const {
  // A short wait spins. In a longer one, a nap's delay hardly counts.
  for (int polls = 0; !has_passed(); polls += polls < kEagerPolls) {
    check_interrupt();
    if (polls == kEagerPolls) std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

Poly::Poly(RingPtr ring, int log_size, const Basis& basis)
    : ring_(std::move(ring)), log_size_(log_size) {
  if (log_size < kMinLogSize || log_size > ring_->log_n()) {
    throw std::invalid_argument("a limb has from 2^10 to N words");
  }
  for (int prime : basis) add_limb(prime);
}

Poly Poly::upload(RingPtr ring, int log_size, const Basis& basis, const Word* words) {
  const Replay::Constants at_once;
  const Poly poly(ring, log_size, basis);
  for (int prime : basis) {
    if (*std::max_element(words, words + poly.size()) >= ring->prime(prime)) {
      throw std::invalid_argument("a residue is not below its prime");
    }
    ring->kernels()->upload(poly.limb(prime), words, poly.size());
    words += poly.size();
  }
  return poly;
}

Poly Poly::given(RingPtr ring, const Basis& basis) {
  if (ring->computes()) throw std::invalid_argument("only a trace has limbs without words");
  const Poly poly(ring, ring->log_n(), basis);
  for (int prime : basis) ring->kernels()->upload(poly.limb(prime), nullptr, 0);
  return poly;
}

Poly Poly::as(Role role) const {
  Poly labelled = *this;
  labelled.role_ = role;
  return labelled;
}

void Poly::download(Word* words) const {
  ring_->synchronize();
  for (int prime : basis_) {
    ring_->kernels()->download(words, limb(prime), size());
    words += size();
  }
}

void Poly::overwrite(const Poly& source) const {
  if (source.log_size_ != log_size_ || source.ring_->primes() != ring_->primes()) {
    throw std::invalid_argument("the rings differ");
  }
  std::vector<Word> words(size());
  for (int prime : basis_) {
    source.select({prime}).download(words.data());
    ring_->kernels()->upload(limb(prime), words.data(), size());
  }
}

Word* Poly::limb(int prime) const {
  if (vanishes_at(prime)) throw std::invalid_argument("only a sum can read a vanishing limb");
  const std::shared_ptr<Word>& limb = shared_limb(prime);
  if (Replay* replay = Replay::capturing(*ring_)) replay->note_use(limb, log_size_);
  return limb.get();
}

Word* Poly::add_limb(int prime) {
  add_limb(prime, ring_->pool().take(log_size_));
  return limbs_.back().get();
}

Poly Poly::select(const Basis& basis) const {
  Poly selected(ring_, log_size_);
  for (int prime : basis) selected.share_limb(prime, *this);
  return selected;
}

Poly Poly::to(const RingPtr& ring) const {
  if (ring->log_n() != ring_->log_n() || ring->primes() != ring_->primes()) {
    throw std::invalid_argument("the rings differ");
  }
  if (ring == ring_ || (ring->device() == "cpu" && ring_->device() == "cpu")) {
    Poly shared = *this;
    shared.ring_ = ring;
    return shared;
  }
  std::vector<Word> words(basis_.size() * size());
  download(words.data());
  return upload(ring, log_size_, basis_, words.data());
}

void Poly::require(const RingPtr& ring, int log_size) const {
  if (ring != ring_ || log_size != log_size_) {
    throw std::invalid_argument("a polynomial has the wrong ring or length");
  }
}

size_t Poly::position(int prime) const {
  return std::find(basis_.begin(), basis_.end(), prime) - basis_.begin();
}

const std::shared_ptr<Word>& Poly::shared_limb(int prime) const {
  const size_t index = position(prime);
  if (index == basis_.size()) {
    throw std::invalid_argument("a polynomial has no limb " + std::to_string(prime));
  }
  return limbs_[index];
}

void Poly::add_limb(int prime, std::shared_ptr<Word> limb) {
  if (static_cast<size_t>(prime) >= ring_->primes().size() || has(prime)) {
    throw std::invalid_argument("a basis names each of the ring's primes at most once");
  }
  limbs_.push_back(std::move(limb));
  basis_.push_back(prime);
}

}  // namespace fheaccel

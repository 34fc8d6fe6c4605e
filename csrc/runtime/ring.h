// RNS polynomials, and the ring that holds their primes, back end and memory.
#pragma once

#include <memory>
#include <vector>

#include "kernels/backend.h"
#include "runtime/pool.h"

namespace fheaccel {

// Indices into the ring's primes.
using Basis = std::vector<int>;

bool contains(const Basis& basis, int prime);
Basis joined(Basis basis, const Basis& more);
Basis without(Basis basis, const Basis& excluded);

// An integer of any size.
struct Integer {
  bool negative = false;
  std::vector<Word> magnitude{1};  // Lowest word first.

  Word modulo(Word q) const;
};

class Ring : public std::enable_shared_from_this<Ring> {
 public:
  template <class MakeBackend>
  Ring(RingShape shape, MakeBackend make_backend)
      : shape_(validated(std::move(shape))),
        backend_(make_backend(shape_)),
        pool_(std::make_shared<Pool>(backend_)) {}
  // For a trace, which takes larger rings, and any primes in place of a chip's wider ones.
  explicit Ring(RingShape shape);

  bool computes() const { return computes_; }
  int log_n() const { return shape_.log_n; }
  const std::vector<Word>& primes() const { return shape_.primes; }
  Word prime(int index) const { return shape_.primes.at(index); }
  // The ring's own, or its scratch while this thread captures a replay.
  Pool& pool() const;
  // The pool that replays share, which goes with the last of them.
  std::shared_ptr<Pool> scratch() const;
  // The same ring with memory of its own, in which a limb is wiped as soon as it is freed. A GPU's
  // ring is its own vault, since all its memory is wiped when it ends.
  std::shared_ptr<Ring> vault();
  size_t reserved_bytes() const;
  std::string device() const { return backend_->device(); }
  std::string description() const { return backend_->description(); }

  // The back end, or this thread's record or replay, for one call: `ring.kernels()->run(...)`.
  // Other threads wait meanwhile.
  struct Kernels {
    std::unique_lock<ForkSafeMutex> lock;
    Backend* backend;
    Backend* operator->() const { return backend; }
  };
  Kernels kernels() const;
  // The moment at which the calls so far will have finished.
  struct Fence {
    std::function<bool()> has_passed;
    void wait() const;  // Without holding up other threads or Ctrl-C.
  };
  Fence fence() const { return {kernels()->fence()}; }
  void synchronize() const { fence().wait(); }
  const std::shared_ptr<Backend>& backend() const { return backend_; }

 private:
  struct Vault {};
  Ring(const Ring& outer, Vault);
  static RingShape validated(RingShape shape);

  RingShape shape_;
  std::shared_ptr<Backend> backend_;
  std::shared_ptr<Pool> pool_;
  mutable std::weak_ptr<Pool> scratch_;
  std::shared_ptr<Ring> vault_;
  bool computes_ = true, is_vault_ = false;
  std::shared_ptr<ForkSafeMutex> mutex_ = std::make_shared<ForkSafeMutex>();  // The back end's.
};
using RingPtr = std::shared_ptr<Ring>;

// Of a sample or a plaintext that is made while a replay is captured. A constant is made once, and
// kept. One that is passing takes no memory between its uses, and is made anew in each run.
enum class Lifetime { kConstant, kPassing };

// A limb for each prime of a basis. Limbs never change once written, so polynomials share them
// freely. A polynomial shorter than the ring's lies in a subring: each of its NTT words stands for
// a run of equal ones.
class Poly {
 public:
  // Without limbs, or with unwritten ones.
  Poly(RingPtr ring, int log_size, const Basis& basis = {});

  static Poly upload(RingPtr ring, int log_size, const Basis& basis, const Word* words);
  void download(Word* words) const;
  // The one exception to limbs that never change: a key's place on a device, which graphs have the
  // address of, takes another key's words.
  void overwrite(const Poly& source) const;
  // An input or a key of a trace.
  static Poly given(RingPtr ring, const Basis& basis);

  const RingPtr& ring() const { return ring_; }
  int log_size() const { return log_size_; }
  size_t size() const { return size_t{1} << log_size_; }
  const Basis& basis() const { return basis_; }
  Role role() const { return role_; }
  Poly as(Role role) const;

  bool has(int prime) const { return position(prime) < basis_.size(); }
  // Whether the limb is zero by construction, and has no memory.
  bool vanishes_at(int prime) const { return !shared_limb(prime); }
  Word* limb(int prime) const;

  Word* add_limb(int prime);
  void add_limb(int prime, std::shared_ptr<Word> limb);
  void add_vanishing_limb(int prime) { add_limb(prime, nullptr); }
  void share_limb(int prime, const Poly& owner) { add_limb(prime, owner.shared_limb(prime)); }

  Poly select(const Basis& basis) const;
  // Shares the limbs if both rings are on one CPU, and copies them otherwise.
  Poly to(const RingPtr& ring) const;

  // Throws unless this is a polynomial of `ring` with 2^log_size words to a limb.
  void require(const RingPtr& ring, int log_size) const;

 private:
  size_t position(int prime) const;
  const std::shared_ptr<Word>& shared_limb(int prime) const;

  RingPtr ring_;
  int log_size_;
  Role role_ = Role::kCiphertext;
  Basis basis_;
  std::vector<std::shared_ptr<Word>> limbs_;
};

}  // namespace fheaccel

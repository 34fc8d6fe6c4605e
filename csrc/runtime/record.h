// What one thread asks of a ring: every kernel and collective, with its work. It stands between the
// runtime and the back end, so a real run and a trace are recorded by the same code.
#pragma once

#include <unordered_map>

#include "kernels/forwarding_backend.h"
#include "runtime/ring.h"
#include "runtime/tape.h"

namespace fheaccel {

enum class KernelKind : int32_t {
  kNtt,
  kInverseNtt,
  kConvert,
  kProducts,
  kEncode,  // The conversion that turns a plaintext's coefficients into limbs.
  kSample,
  kFirstCollective,  // Then one for each Collective.
};

// Counts are of limbs, or of operations on whole limbs.
struct Kernel {
  int32_t kind, step, log_size;
  int32_t limbs;  // Written, or sent.
  int32_t terms;  // Of the sums; in a conversion, sources times targets.
  int32_t multiplications, additions, automorphisms;
  int32_t matrix_terms;        // Those that make up dense matrix products.
  int32_t encoded;             // Polynomials.
  int32_t converted, sources;  // Of the conversions that have several sources.
  int32_t received, peers;
  // A limb counts once in a call. A fresh one had not been read in this step, and a new one never.
  int32_t key_limbs, fresh_key_limbs, new_key_limbs;
  int32_t plaintext_limbs, fresh_plaintext_limbs, new_plaintext_limbs;
  int64_t words_read, plaintext_words;
  double start, seconds;
};

class Record final : public ForwardingBackend {
 public:
  struct Message {
    int peer;
    std::vector<const Word*> limbs;
  };

  Record(RingPtr ring, bool with_tape);
  ~Record() override;

  // The record that this thread's calls on the ring go to, if there is one.
  static Record* of(const Ring& ring);
  void resume();
  void pause();
  // Later kernels belong to this step.
  void begin_step(int step) { step_ = step; }

  // Returns the function to call once the collective has been waited for.
  std::function<void()> note_collective(Collective kind, const std::vector<Message>& sends,
                                        const std::vector<Message>& receives);

  // Waits for their times.
  const std::vector<Kernel>& kernels();
  const Tape& tape() const { return tape_; }
  std::vector<LimbId> names(const Poly& poly);
  void add_result(const Poly& poly);

  void upload(Word* to, const Word* host, size_t words) override;
  void run(Call call) override;

 private:
  enum class Origin : uint8_t { kKernel, kHost, kAggregate };
  // What an address holds now.
  struct Content {
    LimbId name;
    Origin origin = Origin::kKernel;
    int32_t last_kernel = -1, last_step = -1;  // That read it.
  };

  Kernel& open(KernelKind kind, int log_size);
  size_t mark();

  void note(TransformCall& call);
  void note(ConvertCall& call);
  void note(Products& call);
  void note(SmallCall& call);
  template <class Other>
  void note(Other& call);
  void note_conversion(const Conversion& conversion, Kernel& kernel);
  Tape::Sums::Term note_term(const Products::Term& term, int prime, Kernel& kernel);

  Content& content(const Word* limb);
  LimbId read(const Word* limb, int prime, int log_size, Role role = Role::kCiphertext);
  LimbId write(const Word* limb, int prime, int log_size, Origin origin = Origin::kKernel);
  template <class Entry>
  void append(Entry entry);

  const RingPtr ring_;
  const bool with_tape_;
  std::unique_ptr<Clock> clock_;  // None in a trace.
  size_t marks_ = 0;
  std::vector<std::pair<size_t, size_t>> spans_;  // Each kernel's two marks.

  int step_ = 0;
  std::vector<Kernel> kernels_;
  std::unordered_map<const Word*, Content> contents_;
  Tape tape_;
};

}  // namespace fheaccel

// A computation whose kernel calls are kept once, and then run any number of times on new inputs.
//
// Nothing runs while it is captured, but for the making of constants: uploads, samples and
// plaintexts. The replay keeps the constants that it reads alive. Every other limb is scratch,
// which holds nothing between runs, so all the replays of a ring share it, and no polynomial that
// was computed during a capture may be used after it.
#pragma once

#include <functional>
#include <unordered_map>

#include "kernels/forwarding_backend.h"
#include "runtime/ring.h"

namespace fheaccel {

class Replay final : private ForwardingBackend {
 public:
  using Polys = std::vector<Poly>;
  using Computation = std::function<Polys(const Polys&)>;

  // Only the bases of `examples` matter. Throws DeviceFailure if the device has no room, or if
  // extra_bytes() would exceed `budget`.
  Replay(RingPtr ring, const Polys& examples, const Computation& computation, size_t budget);

  Polys run(const Polys& inputs) const;
  // Of its tables, and of the constants that nothing else keeps alive.
  size_t extra_bytes() const;

  // The replay that this thread is capturing on the ring, if there is one.
  static Replay* capturing(const Ring& ring);
  Backend& calls() { return *this; }
  Pool& scratch() const { return *scratch_; }
  void note_use(const std::shared_ptr<Word>& limb, int log_size);

  // While one lives, this thread's calls run at once, on limbs that outlast a capture.
  class Constants {
   public:
    Constants();
    ~Constants();
    Constants(const Constants&) = delete;
    Constants& operator=(const Constants&) = delete;

   private:
    Replay* const interrupted_;
  };

 private:
  // Where the kept calls find an input, or leave a result.
  struct Port {
    explicit Port(const Poly& poly);
    Basis basis;
    std::vector<Word*> limbs;
  };
  struct Constant {
    std::shared_ptr<Word> limb;
    size_t bytes;
  };

  void require_budget() const;

  void upload(Word*, const Word*, size_t) override { refuse(); }
  void download(Word*, const Word*, size_t) override { refuse(); }
  void sample_uniform(const Seed&, const std::vector<UniformLimb>&) override { refuse(); }
  void sample_small(const Seed&, const std::vector<uint64_t>&, Word*) override { refuse(); }
  [[noreturn]] static void refuse();
  void ntt(int log_size, const std::vector<Transform>& limbs) override;
  void inverse_ntt(int log_size, const std::vector<Transform>& limbs) override;
  void convert(int log_size, const std::vector<Conversion>& conversions) override;
  void sum_products(const Products& products) override;

  const RingPtr ring_;
  const std::shared_ptr<Pool> scratch_;
  const size_t budget_;
  size_t unchecked_bytes_ = 0;
  std::unordered_map<const Word*, Constant> constants_;
  std::vector<Port> inputs_, results_;
  Calls calls_;
  Graph graph_;
};

}  // namespace fheaccel

// Turns each call into tables of jobs, uploads them, and launches one grid over all of them.
#include <algorithm>
#include <utility>

#include "kernels/backend.h"
#include "kernels/cuda/conversion.h"
#include "kernels/cuda/event_clock.h"
#include "kernels/cuda/graph.h"
#include "kernels/cuda/status.h"
#include "kernels/cuda/stream.h"
#include "kernels/forwarding_backend.h"
#include "kernels/twiddles.h"

namespace fheaccel {
namespace cuda {
namespace {

constexpr size_t kFirstTableBytes = size_t{1} << 20;
// Slots travel with the tables, so only this many go in one launch.
constexpr size_t kMostEmbeddedSlots = size_t{1} << 19;
constexpr int kTrials = 3;

Factor shoup(Word value, Word q) { return {value, shoup_companion(value, q)}; }

class CudaBackend final : public Backend {
 public:
  CudaBackend(const RingShape& ring, int device, std::string name)
      : log_n_(ring.log_n),
        device_(device),
        name_(std::move(name)),
        twiddles_(allocate_device_memory(ring.primes.size() * sizeof(Word) << log_n_)),
        first_twiddles_(ring.primes.size()),
        converter_(device, moduli_, [this](const Launches& trial) { return seconds(trial); }) {
    for (Word q : ring.primes) moduli_.push_back({q, -montgomery_inverse(q), to_montgomery(1, q)});
  }

  std::string device() const override { return "cuda:" + std::to_string(device_); }
  std::string description() const override { return name_; }
  Queue queue() const { return {device_, stream_}; }

  void* allocate(size_t bytes) override {
    const DeviceScope scope(device_);
    return allocate_device_memory(bytes).release();
  }

  // Wiped, since it may have held a secret, and CUDA would hand that to the next who allocates.
  void release(void* slab, size_t bytes) noexcept override {
    try {
      const DeviceScope scope(device_);
      check(cudaMemsetAsync(slab, 0, bytes, stream_));
      stream_.synchronize();
      check(cudaFree(slab));
    } catch (const DeviceFailure&) {
      // After a fault, or as the process ends, there is nothing left to free.
    }
  }

  void upload(Word* to, const Word* host, size_t words) override {
    const DeviceScope scope(device_);
    stream_.upload(to, host, words * sizeof(Word));
  }

  void download(Word* host, const Word* from, size_t words) override {
    const DeviceScope scope(device_);
    check(cudaMemcpyAsync(host, from, words * sizeof(Word), cudaMemcpyDeviceToHost, stream_));
    stream_.synchronize();
  }

  std::function<bool()> fence() override {
    const DeviceScope scope(device_);
    const auto event = std::make_shared<Event>(make_event());
    check(cudaEventRecord(event->get(), stream_));
    return [event, device = device_] {
      const DeviceScope scope(device);
      const cudaError_t status = cudaEventQuery(event->get());
      if (status != cudaErrorNotReady) check(status);
      return status == cudaSuccess;
    };
  }

  std::unique_ptr<Clock> clock() override { return make_event_clock(queue()); }

  void ntt(int log_size, const std::vector<Transform>& limbs) override {
    submit([&](Launches& launches) {
      std::vector<TransformJob> jobs;
      for (const Transform& limb : limbs) jobs.push_back(transform_job(limb));
      add_transforms(launches, launch_ntt, log_size, jobs);
    });
  }

  void inverse_ntt(int log_size, const std::vector<Transform>& limbs) override {
    submit([&](Launches& launches) {
      std::vector<TransformJob> jobs;
      for (Transform limb : limbs) {
        const Word q = moduli_[limb.prime].q, one_over_size = q - ((q - 1) >> log_size);
        limb.factor = multiply_mod(limb.factor, one_over_size, q);
        TransformJob& job = jobs.emplace_back(transform_job(limb));
        job.second_factor = shoup(multiply_mod(limb.factor, first_twiddles_[limb.prime], q), q);
      }
      add_transforms(launches, launch_inverse_ntt, log_size, jobs);
    });
  }

  void convert(int log_size, const std::vector<Conversion>& conversions) override {
    submit([&](Launches& launches) {
      std::vector<TransformJob> jobs;
      for (const Conversion& conversion : conversions) {
        for (const auto& [out, prime, addend, addend_factor] : conversion.targets) {
          TransformJob& job = jobs.emplace_back(transform_job({out, out, prime, 1}));
          job.addend = addend;
          job.second_factor = shoup(addend_factor, job.q);
        }
      }
      converter_.add(launches, log_size, conversions);
      add_transforms(launches, launch_ntt, log_size, jobs);
    });
  }

  void sum_products(const Products& products) override {
    std::vector<SumBatch> batches;
    std::vector<SumJob> sums;
    std::vector<TermJob> terms;
    int prime = -1, widest = 0;
    for (const Products::Sum& sum : products.sums) {
      if (std::exchange(prime, sum.prime) != sum.prime) batches.push_back({int(sums.size()), 0});
      widest = std::max(widest, ++batches.back().sum_count);
      sums.push_back(sum_job(sum, products.terms));
    }
    for (const Products::Term& term : products.terms) {
      terms.push_back({term.x, term.y, term.galois, term.constant, term.y_shift});
    }
    submit([&](Launches& launches) {
      launches.add([log_n = log_n_, widest, batches = launches.place(batches),
                    sums = launches.place(sums),
                    terms = launches.place(terms)](cudaStream_t stream, std::byte* base) {
        launch_sums(stream, log_n, widest, batches(base), sums(base), terms(base));
      });
    });
  }

  bool embeds() const override { return true; }

  void embed(int log_size, const Embedding& embedding) override {
    const int log_slots = embedding.log_slots;
    const size_t total = embedding.digits.size(), most = kMostEmbeddedSlots >> log_size << 1;
    for (size_t first = 0; first < total; first += most) {
      std::vector<DigitLimbs> digits(std::min(most, total - first));
      for (size_t p = 0; p < digits.size(); ++p) {
        const std::vector<Word*>& limbs = embedding.digits[first + p];
        for (size_t d = 0; d < limbs.size(); ++d) digits[p].limbs[d] = limbs[d];
      }
      submit([&](Launches& launches) {
        const auto slots = launches.place<Slot>(embedding.slots + (2 * first << log_slots),
                                                digits.size() << log_slots);
        launches.add([=, scale = embedding.scale, twiddles = slot_twiddles(embedding),
                      digits = launches.place(digits)](cudaStream_t stream, std::byte* base) {
          launch_embedding(stream, log_size, log_slots, scale, twiddles, slots.rows(base),
                           digits(base));
        });
      });
    }
  }

  Graph capture(Calls calls) override {
    const DeviceScope scope(device_);
    Launches launches;
    captured_ = &launches;
    try {
      for (auto& call : calls) std::exchange(call, nullptr)(*this);
    } catch (...) {
      captured_ = nullptr;
      throw;
    }
    captured_ = nullptr;
    return make_graph(device_, stream_, launches);
  }

  void sample_uniform(const Seed& seed, const std::vector<UniformLimb>& limbs) override {
    std::vector<UniformJob> jobs;
    for (const auto& limb : limbs) jobs.push_back({limb.out, moduli_[limb.prime].q, limb.stream});
    submit([&](Launches& launches) {
      launches.add([log_n = log_n_, seed, jobs = launches.place(jobs)](cudaStream_t stream,
                                                                       std::byte* base) {
        launch_uniform(stream, log_n, seed, jobs(base));
      });
    });
  }

  void sample_small(const Seed& seed, const std::vector<uint64_t>& thresholds, Word* out) override {
    const DeviceScope scope(device_);
    launch_small(stream_, log_n_, seed, thresholds, out);
  }

 private:
  // Made on first use, since a shallow computation touches few of the primes.
  const Word* twiddles(int prime) {
    Word* table = reinterpret_cast<Word*>(twiddles_.get()) + (size_t(prime) << log_n_);
    if (first_twiddles_[prime] == 0) {
      const std::vector<Word> roots = twiddle_table(moduli_[prime].q, log_n_);
      std::vector<Word> words(roots.size());
      for (size_t i = 0; i < roots.size(); ++i) {
        words[twiddle_place(i)] = shoup_companion(roots[i], moduli_[prime].q);
      }
      stream_.upload(table, words.data(), words.size() * sizeof(Word));
      first_twiddles_[prime] = roots[1];
    }
    return table;
  }

  const Slot* slot_twiddles(const Embedding& embedding) {
    if (!slot_twiddles_) {
      std::vector<Slot> table(size_t{1} << (log_n_ - 1));
      for (size_t i = 0; i < table.size(); ++i)
        table[i] = {embedding.cosines[i], embedding.sines[i]};
      slot_twiddles_ = allocate_device_memory(table.size() * sizeof(Slot));
      stream_.upload(slot_twiddles_.get(), table.data(), table.size() * sizeof(Slot));
    }
    return reinterpret_cast<const Slot*>(slot_twiddles_.get());
  }

  TransformJob transform_job(const Transform& limb) {
    const Word q = moduli_[limb.prime].q;
    return {limb.in, limb.out, twiddles(limb.prime), q, -q, shoup(limb.factor, q), {}, nullptr};
  }

  static void add_transforms(Launches& launches, decltype(launch_ntt)* launch, int log_size,
                             const std::vector<TransformJob>& jobs) {
    launches.add([=, table = launches.place(jobs)](cudaStream_t stream, std::byte* base) {
      launch(stream, log_size, table(base));
    });
  }

  // A key product's last terms are its digits, which are what it shares with its neighbours.
  SumJob sum_job(const Products::Sum& sum, const std::vector<Products::Term>& terms) const {
    const Modulus& m = moduli_[sum.prime];
    const Word galois = sum.term_count > 0 ? terms[sum.first_term + sum.term_count - 1].galois : 1;
    return {sum.out,
            sum.first_term,
            sum.term_count,
            shoup(sum.factor, m.q),
            shoup(to_montgomery(sum.factor, m.q), m.q),
            m.q,
            m.r,
            montgomery_inverse(galois)};
  }

  // Makes the launches that `prepare` adds, unless they are for a graph.
  template <class Prepare>
  void submit(Prepare prepare) {
    const DeviceScope scope(device_);
    if (captured_) return prepare(*captured_);
    Launches launches;
    prepare(launches);
    launches.launch(stream_, send(launches));
  }

  // Uploads a call's tables in one copy. Every call uses the same memory: the stream runs in order.
  std::byte* send(const Launches& launches) {
    if (launches.bytes() > table_bytes_) {
      const size_t bytes = std::max(2 * launches.bytes(), kFirstTableBytes);
      stream_.synchronize();
      tables_ = allocate_device_memory(bytes);
      table_bytes_ = bytes;
    }
    launches.upload(stream_, tables_.get());
    return tables_.get();
  }

  // The best of a few runs, since the first also loads the kernel.
  double seconds(const Launches& launches) {
    std::byte* tables = send(launches);
    const std::unique_ptr<Clock> timer = clock();
    timer->mark();
    for (int trial = 0; trial < kTrials; ++trial) {
      launches.launch(stream_, tables);
      timer->mark();
    }
    const std::vector<double>& marks = timer->read();
    double best = marks[1] - marks[0];
    for (int trial = 1; trial < kTrials; ++trial)
      best = std::min(best, marks[trial + 1] - marks[trial]);
    return best;
  }

  const int log_n_, device_;
  const std::string name_;
  std::vector<Modulus> moduli_;
  DeviceMemory twiddles_, slot_twiddles_, tables_;
  std::vector<Word> first_twiddles_;  // Zero until the prime's table has been made.
  size_t table_bytes_ = 0;
  const Converter converter_;
  Launches* captured_ = nullptr;
  Stream stream_;  // Last, so that its work ends before the memory above is freed.
};

}  // namespace

Queue queue_of(const Backend& backend) {
  if (const auto* gpu = dynamic_cast<const CudaBackend*>(&backend)) return gpu->queue();
  if (const auto* outer = dynamic_cast<const ForwardingBackend*>(&backend)) {
    return queue_of(outer->inner());
  }
  throw std::invalid_argument("the ring is not on a GPU");
}

}  // namespace cuda

std::unique_ptr<Backend> make_cuda_backend(const RingShape& ring, int device) {
  const CudaDevice gpu = cuda::require_device(device);
  const cuda::DeviceScope scope(device);
  return std::make_unique<cuda::CudaBackend>(ring, device, gpu.name);
}

}  // namespace fheaccel

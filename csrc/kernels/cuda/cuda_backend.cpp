// Turns each call into tables of jobs, uploads them, and launches one grid over all of them.
#include <algorithm>
#include <cstring>
#include <tuple>
#include <utility>

#include "kernels/backend.h"
#include "kernels/cuda/event_clock.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/status.h"
#include "kernels/cuda/stream.h"
#include "kernels/forwarding_backend.h"
#include "kernels/twiddles.h"

namespace fheaccel {
namespace cuda {
namespace {

constexpr size_t kFirstTableBytes = size_t{1} << 20;
constexpr size_t kTableAlignment = 16;

class CudaBackend final : public Backend {
 public:
  CudaBackend(const RingShape& ring, int device, std::string name)
      : log_n_(ring.log_n),
        device_(device),
        name_(std::move(name)),
        twiddles_(allocate_device_memory(ring.primes.size() * sizeof(Word) << log_n_)),
        has_twiddles_(ring.primes.size()) {
    for (Word q : ring.primes) moduli_.push_back({q, -montgomery_inverse(q), to_montgomery(1, q)});
  }

  std::string device() const override { return "cuda:" + std::to_string(device_); }
  std::string description() const override { return name_; }
  Queue queue() const { return {device_, stream_}; }

  void* allocate(size_t bytes) override {
    const DeviceScope scope(device_);
    return allocate_device_memory(bytes).release();
  }

  // After a fault, or as the process ends, both calls fail and there is nothing left to free.
  void release(void* slab, size_t) noexcept override {
    cudaStreamSynchronize(stream_);
    cudaFree(slab);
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

  void synchronize() override {
    const DeviceScope scope(device_);
    stream_.synchronize();
  }

  std::unique_ptr<Clock> clock() override { return make_event_clock(queue()); }

  void ntt(int log_size, const std::vector<Transform>& limbs) override {
    const DeviceScope scope(device_);
    std::vector<TransformJob> jobs;
    for (const Transform& limb : limbs) jobs.push_back(transform_job(limb));
    launch_ntt(stream_, log_size, std::get<0>(send(jobs)));
  }

  void inverse_ntt(int log_size, const std::vector<Transform>& limbs) override {
    const DeviceScope scope(device_);
    std::vector<TransformJob> jobs;
    for (Transform limb : limbs) {
      const Word q = moduli_[limb.prime].q, one_over_size = q - ((q - 1) >> log_size);
      limb.factor = multiply_mod(limb.factor, one_over_size, q);
      jobs.push_back(transform_job(limb));
    }
    launch_inverse_ntt(stream_, log_size, std::get<0>(send(jobs)));
  }

  void convert(int log_size, const std::vector<Conversion>& conversions) override {
    const DeviceScope scope(device_);
    std::vector<ConversionGroup> groups;
    std::vector<ConversionColumn> columns;
    std::vector<TransformJob> jobs;
    for (const Conversion& conversion : conversions) {
      for (size_t first = 0; first < conversion.targets.size(); first += kGroupTargets) {
        groups.push_back(conversion_group(conversion, first, columns));
      }
      for (const Conversion::Target& target : conversion.targets) {
        // The factor R restores what the matrix product's reduction divided by.
        const Modulus& m = moduli_[target.prime];
        TransformJob& job =
            jobs.emplace_back(transform_job({target.out, target.out, target.prime, m.r}));
        job.addend = target.addend;
        job.addend_factor = to_montgomery(target.addend_factor, m.q);
      }
    }
    const auto [group_table, column_table, job_table] = send(groups, columns, jobs);
    launch_conversions(stream_, log_size, group_table, column_table);
    launch_ntt(stream_, log_size, job_table);
  }

  void sum_products(const Products& products) override {
    const DeviceScope scope(device_);
    std::vector<SumJob> jobs;
    for (const Products::Sum& sum : products.sums) {
      const Modulus& m = moduli_[sum.prime];
      const Word factor = to_montgomery(to_montgomery(sum.factor, m.q), m.q);
      jobs.push_back({sum.out, m, factor, sum.first_term, sum.term_count});
    }
    const auto [job_table, term_table] = send(jobs, products.terms);
    launch_sums(stream_, log_n_, job_table, term_table);
  }

  void sample_uniform(const Seed& seed, const std::vector<UniformLimb>& limbs) override {
    const DeviceScope scope(device_);
    std::vector<UniformJob> jobs;
    for (const auto& limb : limbs) jobs.push_back({limb.out, moduli_[limb.prime].q, limb.stream});
    launch_uniform(stream_, log_n_, seed, std::get<0>(send(jobs)));
  }

  void sample_small(const Seed& seed, const std::vector<uint64_t>& thresholds, Word* out) override {
    const DeviceScope scope(device_);
    launch_small(stream_, log_n_, seed, thresholds, out);
  }

 private:
  // Made on first use, since a shallow computation touches few of the primes.
  const Word* twiddles(int prime) {
    Word* table = reinterpret_cast<Word*>(twiddles_.get()) + (size_t(prime) << log_n_);
    if (!has_twiddles_[prime]) {
      std::vector<Word> words = twiddle_table(moduli_[prime].q, log_n_);
      for (Word& word : words) word = to_montgomery(word, moduli_[prime].q);
      stream_.upload(table, words.data(), words.size() * sizeof(Word));
      has_twiddles_[prime] = true;
    }
    return table;
  }

  TransformJob transform_job(const Transform& limb) {
    const Modulus& m = moduli_[limb.prime];
    return {limb.in, limb.out, twiddles(limb.prime), nullptr, m, to_montgomery(limb.factor, m.q),
            0};
  }

  // The targets from `first` on, with their part of the matrix appended to `columns`.
  ConversionGroup conversion_group(const Conversion& conversion, size_t first,
                                   std::vector<ConversionColumn>& columns) const {
    const size_t sources = conversion.sources.size(), start = columns.size();
    for (const auto& [limb, weight] : conversion.sources) columns.push_back({{}, limb, weight});
    columns.emplace_back();
    ConversionGroup group{{}, static_cast<int>(start), static_cast<int>(sources)};
    for (size_t t = 0; t < kGroupTargets && first + t < conversion.targets.size(); ++t) {
      const Conversion::Target& target = conversion.targets[first + t];
      group.targets[t] = {target.out, moduli_[target.prime]};
      const Word* row = &conversion.matrix[(first + t) * (sources + 1)];
      for (size_t s = 0; s <= sources; ++s) columns[start + s].entries[t] = row[s];
    }
    return group;
  }

  // Uploads a call's tables in one copy. Every call uses the same memory: the stream runs in order.
  template <class... Rows>
  std::tuple<Table<Rows>...> send(const std::vector<Rows>&... tables) {
    const auto padded = [](const auto& rows) {
      return (rows.size() * sizeof rows[0] + kTableAlignment - 1) & -kTableAlignment;
    };
    packed_.resize((padded(tables) + ...));
    if (packed_.size() > table_bytes_) {
      const size_t bytes = std::max(2 * packed_.size(), kFirstTableBytes);
      stream_.synchronize();
      tables_ = allocate_device_memory(bytes);
      table_bytes_ = bytes;
    }
    size_t end = 0;
    const auto pack = [&](const auto& rows) {
      if (!rows.empty()) std::memcpy(&packed_[end], rows.data(), rows.size() * sizeof rows[0]);
      return tables_.get() + std::exchange(end, end + padded(rows));
    };
    const std::tuple<Table<Rows>...> sent{
        Table<Rows>{reinterpret_cast<const Rows*>(pack(tables)), tables.size()}...};
    stream_.upload(tables_.get(), packed_.data(), packed_.size());
    return sent;
  }

  const int log_n_, device_;
  const std::string name_;
  std::vector<Modulus> moduli_;
  DeviceMemory twiddles_, tables_;
  std::vector<bool> has_twiddles_;
  size_t table_bytes_ = 0;
  std::vector<std::byte> packed_;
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

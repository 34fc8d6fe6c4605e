// A back end that hands every call to another; a subclass overrides those that it changes.
// It neither embeds nor captures as the other does, since the subclass would not see that work.
#pragma once

#include <utility>

#include "kernels/backend.h"

namespace fheaccel {

class ForwardingBackend : public Backend {
 public:
  explicit ForwardingBackend(std::shared_ptr<Backend> inner) : inner_(std::move(inner)) {}

  Backend& inner() const { return *inner_; }

  std::string device() const override { return inner_->device(); }
  std::string description() const override { return inner_->description(); }
  void* allocate(size_t bytes) override { return inner_->allocate(bytes); }
  void release(void* slab, size_t bytes) noexcept override { inner_->release(slab, bytes); }
  void upload(Word* to, const Word* host, size_t words) override {
    inner_->upload(to, host, words);
  }
  void download(Word* host, const Word* from, size_t words) override {
    inner_->download(host, from, words);
  }
  std::function<bool()> fence() override { return inner_->fence(); }
  void keep_secrets(bool must) override { inner_->keep_secrets(must); }
  std::unique_ptr<Clock> clock() override { return inner_->clock(); }
  void ntt(int log_size, const std::vector<Transform>& limbs) override {
    inner_->ntt(log_size, limbs);
  }
  void inverse_ntt(int log_size, const std::vector<Transform>& limbs) override {
    inner_->inverse_ntt(log_size, limbs);
  }
  void convert(int log_size, const std::vector<Conversion>& conversions) override {
    inner_->convert(log_size, conversions);
  }
  void sum_products(const Products& products) override { inner_->sum_products(products); }
  void sample_uniform(const Seed& seed, const std::vector<UniformLimb>& limbs) override {
    inner_->sample_uniform(seed, limbs);
  }
  void sample_small(const Seed& seed, const std::vector<uint64_t>& thresholds, Word* out) override {
    inner_->sample_small(seed, thresholds, out);
  }

 private:
  const std::shared_ptr<Backend> inner_;
};

}  // namespace fheaccel

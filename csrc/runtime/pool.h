#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "kernels/backend.h"

namespace fheaccel {

// A back end's memory, handed out a limb at a time. Limbs have few sizes, so nothing fragments, and
// once a computation has reached its peak nothing more is allocated. Kernels run in order, so a
// limb may be reused as soon as the last call that reads it has been made.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  explicit Pool(std::shared_ptr<Backend> backend) : backend_(std::move(backend)) {}
  ~Pool();

  // Words from the start of one limb to the start of the next.
  static size_t stride(int log_size);

  // Adjacent limbs, which keep the pool alive.
  std::shared_ptr<Word> take(int log_size, size_t limbs = 1);
  size_t reserved_bytes() const;
  bool owns(const Word* limb) const;

 private:
  struct Slab {
    void* memory;
    size_t bytes;
  };
  struct SizeClass {
    std::vector<Word*> free;
    size_t blocks = 0;
  };

  void grow(SizeClass& size_class, size_t block_words, size_t least_blocks);

  std::shared_ptr<Backend> backend_;
  mutable std::mutex mutex_;
  std::vector<Slab> slabs_;
  std::map<size_t, SizeClass> classes_;  // By the words in a block.
};

}  // namespace fheaccel

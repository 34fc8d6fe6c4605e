#pragma once

#include <list>
#include <map>
#include <memory>
#include <vector>

#include "kernels/backend.h"
#include "runtime/fork.h"

namespace fheaccel {

// A back end's memory, handed out a limb at a time. Limbs have few sizes, so nothing fragments, and
// once a computation has reached its peak nothing more is allocated. Kernels run in order, so a
// limb may be reused as soon as the last call that reads it has been made.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  // What becomes of a limb that has been given up.
  enum class Freed {
    kIdle,
    kWiped,    // For secrets, in the host's memory.
    kReplayed  // Kept calls still use it.
  };

  explicit Pool(std::shared_ptr<Backend> backend, Freed freed = Freed::kIdle);
  ~Pool();

  // Words from the start of one limb to the start of the next.
  static size_t stride(int log_size);

  // For when memory has run out. Each pool gives back its idle slabs, and until it next grows,
  // those that become idle.
  static void shed_all();

  // Adjacent limbs, which keep the pool alive.
  std::shared_ptr<Word> take(int log_size, size_t limbs = 1);
  size_t reserved_bytes() const;
  bool owns(const Word* limb) const;

 private:
  struct SizeClass;
  struct Slab {
    SizeClass* size_class;
    Word* memory;
    size_t blocks, taken;
    size_t bytes() const { return blocks * size_class->words * sizeof(Word); }
  };
  struct Block {
    Word* words;
    std::list<Slab>::iterator slab;
  };
  struct SizeClass {
    size_t words, blocks;
    std::vector<Block> free;
  };

  Block take_block(size_t words, size_t least_growth, size_t most_growth);
  void give_back(const Block& block) noexcept;
  void grow(SizeClass& size_class, size_t blocks);
  void release(std::list<Slab>::iterator slab) noexcept;
  void shed();
  void mark(const Word* words, size_t count, bool is_usable) const;

  const std::shared_ptr<Backend> backend_;
  const Freed freed_;
  mutable ForkSafeMutex mutex_;
  std::list<Slab> slabs_;
  std::map<size_t, SizeClass> classes_;  // By the words in a block.
  bool is_shedding_ = false;
};

}  // namespace fheaccel

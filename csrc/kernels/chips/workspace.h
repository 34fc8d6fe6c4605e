// A back end's memory for one purpose, which grows to its largest use and is then reused. Calls
// take effect in order, so a use may follow the last at once.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/backend.h"
#include "kernels/chips/tile.h"

namespace fheaccel::chips {

class Workspace {
 public:
  explicit Workspace(Backend& backend) : backend_(backend) {}
  ~Workspace() { release(); }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  Limbs limbs(int log_size, size_t count) {
    const size_t stride = (size_t{1} << log_size) + kGapWords;
    return {reserve(count * stride), stride};
  }

  template <class Row>
  const Row* upload(const std::vector<Row>& rows) {
    const size_t words = rows.size() * sizeof(Row) / sizeof(Word);
    Word* table = reserve(words);
    backend_.upload(table, reinterpret_cast<const Word*>(rows.data()), words);
    return reinterpret_cast<const Row*>(table);
  }

 private:
  static constexpr size_t kGapWords = 16;  // The readable bytes that must follow a limb.
  static constexpr size_t kLeastWords = 1024;

  Word* reserve(size_t words) {
    if (words > words_) {
      words = std::max(words, kLeastWords);
      release();
      memory_ = static_cast<Word*>(backend_.allocate(words * sizeof(Word)));
      words_ = words;
    }
    return memory_;
  }

  void release() {
    if (words_ != 0) backend_.release(memory_, std::exchange(words_, 0) * sizeof(Word));
  }

  Backend& backend_;
  Word* memory_ = nullptr;
  size_t words_ = 0;
};

}  // namespace fheaccel::chips

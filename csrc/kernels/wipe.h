// Erasing what may have been secret, in ways that the compiler cannot leave out.
#pragma once

#include <cstring>
#include <memory>
#include <vector>

namespace fheaccel {

inline void wipe(void* memory, size_t bytes) {
  std::memset(memory, 0, bytes);
  asm volatile("" : : "r"(memory) : "memory");
}

// The frames of the calls that have just returned.
__attribute__((noinline)) inline void wipe_stack() {
  char frames[32 << 10];
  wipe(frames, sizeof frames);
}

template <class T>
struct WipingAllocator {
  using value_type = T;

  T* allocate(size_t count) { return std::allocator<T>().allocate(count); }
  void deallocate(T* memory, size_t count) {
    wipe(memory, count * sizeof(T));
    std::allocator<T>().deallocate(memory, count);
  }
  bool operator==(WipingAllocator) const { return true; }
  bool operator!=(WipingAllocator) const { return false; }
};

template <class T>
using WipedVector = std::vector<T, WipingAllocator<T>>;

}  // namespace fheaccel

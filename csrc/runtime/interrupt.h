// How long calls answer Ctrl-C.
#pragma once

#include <chrono>

namespace fheaccel {

// Set by the program that hosts the runtime. It throws if the call should end.
inline void (*interrupt_handler)() = nullptr;

// For places that hold no lock, and that an exception may leave.
inline void check_interrupt() {
  using Time = std::chrono::steady_clock;
  static thread_local Time::time_point next;
  if (!interrupt_handler || Time::now() < next) return;
  next = Time::now() + std::chrono::milliseconds(100);
  interrupt_handler();
}

// In a loop whose turns are too short to read the clock in each.
inline void check_interrupt(size_t turn) {
  if (turn % 4096 == 0) check_interrupt();
}

}  // namespace fheaccel

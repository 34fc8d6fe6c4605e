// Base conversion's matrix product: the tables for its two kernels, and the choice between them.
#pragma once

#include "kernels/cuda/launches.h"

namespace fheaccel::cuda {

class Converter {
 public:
  // Runs some launches, and gives their seconds.
  using Timer = std::function<double(const Launches&)>;

  // Throws DeviceFailure if FHEACCEL_CONVERSION asks for what cannot be had.
  Converter(int device, const std::vector<Modulus>& moduli, Timer timer);

  // Leaves z[t], below 2q, in each target.
  void add(Launches& launches, int log_size, const std::vector<Conversion>& conversions) const;

 private:
  enum class Choice { kTimed, kCounted, kPlain, kTensor };
  static Choice requested_choice();

  bool prefers_tensor_cores(int log_size, const std::vector<Conversion>& conversions) const;
  void add_digits(Launches& launches, int log_size,
                  const std::vector<Conversion>& conversions) const;
  void add_plain(Launches& launches, int log_size,
                 const std::vector<Conversion>& conversions) const;
  void add_tensor(Launches& launches, int log_size,
                  const std::vector<Conversion>& conversions) const;

  const int device_;
  const std::vector<Modulus>& moduli_;
  const Timer timer_;
  const Choice choice_ = requested_choice();
};

}  // namespace fheaccel::cuda

// Launches that have yet to be made, with the tables that they will read from device memory.
#pragma once

#include <cstring>
#include <functional>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/stream.h"

namespace fheaccel::cuda {

class Launches {
 public:
  // Gives a table, once it is known where the bytes are on the device.
  template <class Row>
  struct Placed {
    size_t offset, count;
    Row* rows(std::byte* base) const { return reinterpret_cast<Row*>(base + offset); }
    Table<Row> operator()(std::byte* base) const { return {rows(base), count}; }
  };
  using Launch = std::function<void(cudaStream_t stream, std::byte* base)>;

  template <class Row>
  Placed<Row> place(const void* rows, size_t count) {
    const size_t offset = (bytes_.size() + kAlignment - 1) / kAlignment * kAlignment;
    bytes_.resize(offset + count * sizeof(Row));
    if (count > 0) std::memcpy(&bytes_[offset], rows, count * sizeof(Row));
    return {offset, count};
  }
  template <class Row>
  Placed<Row> place(const std::vector<Row>& rows) {
    return place<Row>(rows.data(), rows.size());
  }
  void add(Launch launch) { launches_.push_back(std::move(launch)); }

  size_t bytes() const { return bytes_.size(); }
  void upload(Stream& stream, std::byte* base) const {
    stream.upload(base, bytes_.data(), bytes());
  }
  void launch(cudaStream_t stream, std::byte* base) const {
    for (const Launch& launch : launches_) launch(stream, base);
  }

 private:
  static constexpr size_t kAlignment = 32;  // A sector.

  std::vector<std::byte> bytes_;
  std::vector<Launch> launches_;
};

}  // namespace fheaccel::cuda

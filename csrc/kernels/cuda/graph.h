#pragma once

#include "kernels/cuda/launches.h"

namespace fheaccel::cuda {

// The launches as a CUDA graph for that stream, with their tables kept on the device.
Graph make_graph(int device, Stream& stream, const Launches& launches);

}  // namespace fheaccel::cuda

#pragma once

#include "kernels/cuda/stream.h"

namespace fheaccel::cuda {

// Marks are events in the queue's stream.
std::unique_ptr<Clock> make_event_clock(Queue queue);

}  // namespace fheaccel::cuda

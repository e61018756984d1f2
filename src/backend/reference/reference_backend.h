#pragma once

#include "backend/backend.h"

namespace bitsmith {

// Scalar and obvious, with sums in double. It defines each operation; nobody tunes it.
std::unique_ptr<Backend> make_reference_backend(ThreadPool& pool);

}  // namespace bitsmith

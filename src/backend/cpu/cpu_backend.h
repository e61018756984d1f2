#pragma once

#include "backend/backend.h"
#include "backend/cpu/blas.h"
#include "base/isa.h"

namespace bitsmith {

// The tuned kernels of one instruction set, which the processor must support.
std::unique_ptr<Backend> make_cpu_backend(Isa isa, ThreadPool& pool, Sgemm blas = nullptr);

}  // namespace bitsmith

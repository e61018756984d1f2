#include "backend/backend.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/reference/reference_backend.h"
#include "base/error.h"

namespace bitsmith {

std::unique_ptr<Backend> make_backend(std::string_view device, ThreadPool& pool) {
  if (device == "cpu") return make_cpu_backend(active_isa(), pool, default_blas());
  if (device == "reference") return make_reference_backend(pool);
  fail(ErrorKind::kUsage, "--device {}: this build has no such back end; use cpu", device);
}

}  // namespace bitsmith

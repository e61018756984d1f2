#include "backend/backend.h"
#include "base/error.h"

namespace bitsmith {

std::unique_ptr<Backend> make_backend(std::string_view device, ThreadPool&) {
  fail(ErrorKind::kUsage, "--device {}: this build has no such back end; use cpu", device);
}

}  // namespace bitsmith

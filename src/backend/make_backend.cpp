#include <algorithm>

#include "backend/mlx/device_check.h"
#include "backend/mlx/mlx_backend.h"
#include "backend/mlx/plugin_loader.h"
#include "backend/reference/reference_backend.h"
#include "base/error.h"
#include "base/strings.h"

namespace bitsmith {

namespace {

MlxDevice open_checked(bool gpu, ThreadPool& pool) {
  check_device(load_plugin(), gpu);
  return {load_plugin(), gpu, pool};
}

}  // namespace

std::unique_ptr<Backend> make_backend(std::string_view typed, ThreadPool& pool) {
  const std::string device = lower_case(typed);
  if (device == "cpu") return std::make_unique<CpuBackend>(active_isa(), pool, default_blas());
  if (device == "reference") return make_reference_backend(pool);
  if (std::ranges::count(kDeviceNames, device) == 0) {
    fail(ErrorKind::kUsage, "--device {}: give auto, cpu, gpu, metal, cuda or mlx-cpu", typed);
  }
  const bool gpu = device != "mlx-cpu";
  auto backend = std::make_unique<MlxBackend>(pool, gpu ? DeviceRules() : kAllOnDevice,
                                              [gpu, &pool] { return open_checked(gpu, pool); });
  if (device == "auto") return backend;
  if (backend->device() == nullptr) fail(ErrorKind::kUsage, "--device {}: {}", device, backend->why_no_gpu());
  if (const std::string& kind = backend->device()->kind; device != "gpu" && device != kind) {
    fail(ErrorKind::kUsage, "--device {}: the GPU here is of the kind {}; pass --device gpu", device, kind);
  }
  return backend;
}

}  // namespace bitsmith

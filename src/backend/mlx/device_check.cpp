#include "backend/mlx/device_check.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "backend/mlx/mlx_backend.h"
#include "base/error.h"
#include "format/affine.h"

namespace bitsmith {

namespace {

constexpr int64_t kCheckedRows = 96, kCheckedWidth = 128;

class DeviceCheck {
 public:
  DeviceCheck(const plugin::Api& api, bool gpu)
      : cpu_(active_isa(), pool_), mlx_(pool_, kAllOnDevice, [&api, gpu, this] { return MlxDevice(api, gpu, pool_); }) {
    if (mlx_.device() == nullptr) fail(ErrorKind::kUsage, "{}", mlx_.why_no_gpu());
    std::minstd_rand random(1);
    std::generate_n(x_[0], kCheckedRows * kCheckedWidth, [&] { return static_cast<float>(random()) * 0x1p-30F - 1; });
    for (uint8_t& code : weights_.codes) code = static_cast<uint8_t>(random() >> 8);
    const std::span<const float> some(x_[0], weights_.scales.size() / 2);
    encode_floats(DType::kBf16, some, weights_.scales.data());
    encode_floats(DType::kBf16, {x_[kCheckedRows / 2], some.size()}, weights_.biases.data());
  }

  void run() {
    const ConstRows x = x_;
    const MatrixView stack[] = {weights_.view(), weights_.view()};
    Routing routing;
    cpu_.route(x.slice_cols(0, 2), 1, false, routing);
    compare("a float product", [&](Backend& backend, Rows y) {
      backend.gemm(x, x, y.slice_cols(0, kCheckedRows), {.transpose_b = true});
    });
    compare("a quantized product", [&](Backend& backend, Rows y) { backend.matmul(stack[0], x, y); });
    compare("a product over experts",
            [&](Backend& backend, Rows y) { backend.add_experts({stack, stack, stack}, routing, x, y, {}); });
    compare("attention", [&](Backend& backend, Rows y) {
      KvCache cache;
      const AttentionSlice slice{&cache, 0, kCheckedRows};
      backend.attention({2, 2, kCheckedWidth / 2, 0.125F}, {&slice, 1}, x, x, x, y, {});
    });
  }

 private:
  void compare(std::string_view what, FunctionRef<void(Backend&, Rows)> compute) {
    // Float32 stays ten times below this, and TF32 lies three times above.
    constexpr double kLargestError = 5e-5;
    RowBuffer expected(kCheckedRows, kCheckedWidth), actual(kCheckedRows, kCheckedWidth);
    compute(cpu_, expected);
    compute(mlx_, actual);
    double error = 0, energy = 0;
    for (int64_t i = 0; i < kCheckedRows * kCheckedWidth; ++i) {
      error += std::pow(actual[0][i] - expected[0][i], 2);
      energy += std::pow(expected[0][i], 2);
    }
    if (std::sqrt(error / energy) < kLargestError) return;
    fail(ErrorKind::kIo, "{} failed its check: {} is off by {:.1e} of its size", mlx_.device()->model, what,
         std::sqrt(error / energy));
  }

  ThreadPool pool_{1};
  CpuBackend cpu_;
  MlxBackend mlx_;
  RowBuffer x_{kCheckedRows, kCheckedWidth};
  AffineMatrix weights_{kCheckedWidth, kCheckedWidth, {4, 64}, DType::kBf16};
};

}  // namespace

void check_device(const plugin::Api& api, bool gpu) { DeviceCheck(api, gpu).run(); }

}  // namespace bitsmith

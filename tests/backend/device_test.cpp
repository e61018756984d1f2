// What only a back end with a device does.
#include <cmath>

#include "backend/kernel_suite.h"
#include "backend/mlx/device_check.h"
#include "backend/mlx/plugin_loader.h"
#include "base/error.h"
#include "format/affine.h"

namespace bitsmith::testing {

namespace {

class Device : public Kernels {};

INSTANTIATE_TEST_SUITE_P(Each, Device, ::testing::Values("mlx-cpu", "gpu"),
                         [](const auto& instance) { return instance.param == "gpu" ? "gpu" : "mlxcpu"; });

TEST_P(Device, HeldWeightsAreSentOnceAndForgottenAfterTheHold) {
  RowBuffer values = random_rows(40, 64), before(5, 40), during(5, 40), after(5, 40);
  const RowBuffer x = random_rows(5, 64);
  const MatrixView weights = dense_view(values);
  for (const int64_t budget : {int64_t{1} << 20, int64_t{100}}) {
    tuned_->set_device_budget({budget, 1 << 20});
    {
      const DeviceHold held = tuned_->hold({&weights, 1});
      tuned_->matmul(weights, x, before);
      // No caller may do this, but it shows which copy is used.
      reference_->scale(values, 2);
      tuned_->matmul(weights, x, during);
    }
    tuned_->matmul(weights, x, after);
    EXPECT_TRUE(rows_match(during, budget > 100 ? before : after, 0)) << budget;
    reference_->scale(before, 2);
    EXPECT_TRUE(rows_match(after, before, 0));
  }
}

TEST_P(Device, ExpertsOfEveryFormMatchInOneProductOrInPieces) {
  const RowBuffer x = random_rows(70, 128);
  Routing routing;
  reference_->route(random_rows(70, 7), 3, true, routing);
  const auto matrix = [&](int form, int64_t rows, int64_t cols) {
    return form == 0   ? dense_matrix(rows, cols, DType::kBf16)
           : form == 1 ? fp8_matrix(rows + 8, cols, 32, DType::kBf16).slice_rows(8, rows)
                       : affine_matrix(rows, cols, {8, 64}, DType::kF32);
  };
  // The last is a stack of mixed forms.
  for (int form = 0; form < 4; ++form) {
    std::vector<MatrixView> gate, down;
    for (int expert = 0; expert < 7; ++expert) {
      gate.push_back(matrix(form < 3 ? form : expert % 3, 64, 128));
      down.push_back(matrix(form < 3 ? form : expert % 3, 128, 64));
    }
    const Experts experts{gate, gate, down, Nonlinearity::kGeluTanh};
    RowBuffer expected(70, 128);
    reference_->add_experts(experts, routing, x, expected, {});
    for (const int64_t piece : {1 << 20, 70'000, 1}) {
      tuned_->set_device_budget({1 << 20, piece});
      const DeviceHold held = tuned_->hold(gate);
      RowBuffer actual(70, 128);
      tuned_->add_experts(experts, routing, x, actual, {});
      EXPECT_TRUE(rows_match(actual, expected, 2e-5F)) << "form " << form << ", pieces of " << piece;
    }
  }
}

// From some hundreds of rows on, the device turns codes into floats first.
TEST_P(Device, AffineWeightsMatchOnManyRows) {
  const RowBuffer x = random_rows(1100, 128);
  Routing routing;
  reference_->route(random_rows(1100, 2), 1, true, routing);
  for (const int bits : kAffineBits) {
    const std::array stack{affine_matrix(128, 128, {bits, 32}, DType::kBf16),
                           affine_matrix(128, 128, {bits, 32}, DType::kBf16)};
    const auto compute = [&](Backend& backend) {
      RowBuffer y(1100, 128);
      backend.matmul(stack[0], x, y);
      backend.add_experts({stack, stack, stack}, routing, x, y, {});
      return y;
    };
    EXPECT_TRUE(rows_match(compute(*tuned_), compute(*reference_), 2e-5F)) << bits << " bits";
  }
}

TEST_P(Device, APendingSumReachesTheHostOnlyWhenAskedFor) {
  RowBuffer actual = random_rows(48, 48), expected(actual.view());
  const RowBuffer start(actual.view());
  std::unique_ptr<DeviceSum> pending;
  for (const int64_t rows : {33, 1, 70}) {
    const RowBuffer x = random_rows(rows, 48);
    tuned_->gemm(x, x, actual, {.transpose_a = true, .accumulate = true, .pending = &pending});
    reference_->gemm(x, x, expected, {.transpose_a = true, .accumulate = true});
  }
  EXPECT_TRUE(rows_match(actual, start, 0));
  ASSERT_NE(pending, nullptr);
  pending->add_to(actual);
  EXPECT_TRUE(rows_match(actual, expected, 2e-5F));
}

TEST_P(Device, HessiansOfSeveralChoicesOfRowsMatch) {
  RowBuffer x(50, 24);
  decode_rows(dense_matrix(50, 24, DType::kBf16), 0, x);
  const std::unique_ptr<DeviceRows> kept = tuned_->keep_rows(50, 24);
  kept->write(20, x.view().slice_rows(20, 30));
  kept->write(0, x.view().slice_rows(0, 20));
  const std::vector<int64_t> rows = {49, 0, 7, 7, 21, 3, 30};
  const std::vector<float> weights = {1, 0.25F, 3, 0, 9, 2, 0.5F};
  const auto choice = [&](size_t first, size_t count) {
    return WeightedRows{std::span(rows).subspan(first, count), std::span(weights).subspan(first, count)};
  };
  const WeightedRows choices[] = {choice(0, 5), choice(0, 0), choice(6, 1), choice(2, 5)};
  RowBuffer actual(std::ssize(choices) * 24, 24), expected(actual.view());
  std::vector<Rows> sums;
  for (const WeightedRows& each : choices) {
    const Rows sum = expected.view().slice_rows(std::ssize(sums) * 24, 24);
    sums.push_back(actual.view().slice_rows(std::ssize(sums) * 24, 24));
    for (size_t pick = 0; pick < each.rows.size(); ++pick) {
      for (int64_t i = 0; i < 24; ++i) {
        for (int64_t j = 0; j <= i; ++j)
          sum[i][j] += each.weights[pick] * x[each.rows[pick]][i] * x[each.rows[pick]][j];
      }
    }
  }
  kept->add_squares(choices, sums);
  EXPECT_TRUE(rows_match(actual, expected, 2e-5F));
  tuned_->set_device_budget({3000, 1});
  EXPECT_EQ(tuned_->keep_rows(50, 24), nullptr);
}

TEST_P(Device, WholeSequencesAttendWithoutACache) {
  const float sinks[] = {-1, 0.5F, 9, 2};
  // The first two have a fused kernel on a GPU.
  for (const AttentionShape& shape : {AttentionShape{4, 2, 64, 0.125F}, AttentionShape{4, 1, 128, 0.1F, 9, 0, sinks},
                                      AttentionShape{2, 1, 256, 0.06F, 0, 40}}) {
    const RowBuffer q = random_rows(58, int64_t{shape.heads} * shape.head_dim, 2),
                    k = random_rows(58, int64_t{shape.kv_heads} * shape.head_dim),
                    v = random_rows(58, shape.kv_heads * shape.value_size());
    const auto attend = [&](Backend& backend) {
      KvCache caches[3];
      const AttentionSlice slices[] = {
          {&caches[0], 0, 20, 0, true}, {&caches[1], 0, 1, 0, true}, {&caches[2], 0, 37, 0, true}};
      RowBuffer out(58, shape.heads * shape.value_size());
      backend.attention(shape, slices, q, k, v, out, {.bulk = true});
      EXPECT_EQ(caches[0].bytes() == 0, backend.device() != nullptr);
      return out;
    };
    EXPECT_TRUE(rows_match(attend(*tuned_), attend(*reference_), 2e-5F)) << shape.head_dim;
  }
}

TEST_P(Device, ALongPromptAttendsInBlocksAndLeavesTheCacheThatDecodingNeeds) {
  constexpr int64_t kRows = 2200;
  const AttentionShape shape{8, 1, 2, 0.7F, 2100};
  const RowBuffer q = random_rows(kRows, 16, 2), k = random_rows(kRows, 2), v = random_rows(kRows, 2);
  const auto attend = [&](Backend& backend) {
    KvCache cache;
    RowBuffer out(kRows, 16);
    for (const auto& [first, count] : {std::pair<int64_t, int64_t>(0, 90), {90, kRows - 91}, {kRows - 1, 1}}) {
      const AttentionSlice slice{&cache, first, count};
      backend.attention(shape, {&slice, 1}, q.view().slice_rows(first, count), k.view().slice_rows(first, count),
                        v.view().slice_rows(first, count), out.view().slice_rows(first, count),
                        {.phase = count == 1 ? Phase::kDecode : Phase::kPrompt});
    }
    return out;
  };
  CpuBackend cpu(active_isa(), three_threads_);
  EXPECT_TRUE(rows_match(attend(*tuned_), attend(cpu), 2e-5F));
}

TEST_P(Device, Tf32IsUsedOnlyWhereRoundingIsAllowed) {
  const std::unique_ptr<Backend> usual = device_backend(one_thread_, kAllOnDevice);
  const RowBuffer a = random_rows(128, 256), b = random_rows(256, 128);
  RowBuffer actual(128, 128), expected(128, 128);
  reference_->gemm(a, b, expected, {});
  for (const auto& [rounding, tolerance] : {std::pair(Activations::kInt8, 2e-3F),
                                            {Activations::kFloat, 5e-6F},
                                            {Activations::kBf16, 2e-3F},
                                            {Activations::kInt16, 5e-6F}}) {
    usual->gemm(a, b, actual, {.rounding = rounding});
    EXPECT_TRUE(rows_match(actual, expected, tolerance)) << activations_name(rounding);
  }
}

TEST_P(Device, OnlyLargeCallsOpenTheDevice) {
  int opened = 0;
  MlxBackend backend(one_thread_, {}, [&]() -> MlxDevice {
    ++opened;
    fail(ErrorKind::kUsage, "there is none");
  });
  const RowBuffer x = random_rows(1024, 512);
  const MatrixView weights = affine_matrix(512, 512, {}, DType::kBf16);
  RowBuffer y(1024, 512);
  backend.matmul(weights, x.view().slice_rows(0, 200), y.view().slice_rows(0, 200), {Activations::kInt8});
  backend.matmul(weights, x, y, {Activations::kInt8, Phase::kDecode});
  EXPECT_EQ(opened, 0);
  for (int call = 0; call < 2; ++call) backend.matmul(weights, x, y, {Activations::kInt8});
  EXPECT_EQ(opened, 1);
  EXPECT_EQ(backend.why_no_gpu(), "there is none");
}

TEST_P(Device, TheCheckRefusesADeviceThatRoundsAsTf32Does) {
  const bool gpu = GetParam() == "gpu";
  check_device(load_plugin(), gpu);
  plugin::Api rounding = load_plugin();
  rounding.read = [](const plugin::Array* array) -> const void* {
    auto* bits = static_cast<uint32_t*>(const_cast<void*>(load_plugin().read(array)));
    for (int i = 0; i < 96 * 96; ++i) bits[i] = (bits[i] + 0x1000) & ~0x1FFFU;
    return bits;
  };
  EXPECT_THROW(check_device(rounding, gpu), Error);
}

}  // namespace

}  // namespace bitsmith::testing

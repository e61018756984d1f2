#include <array>

#include "backend/kernel_suite.h"

namespace bitsmith::testing {
namespace {

TEST_P(Kernels, RowOperationsMatch) {
  for (const int64_t cols : {6, 64, 302}) {
    // Wide enough to reach both ends of the exponential's range.
    for (const float spread : {1.F, 70.F}) {
      const RowBuffer start = random_rows(5, cols, spread), other_buffer = random_rows(5, cols, spread);
      const ConstRows other = other_buffer;
      const auto check = [&](const char* name, FunctionRef<void(Backend&, Rows)> operation) {
        RowBuffer actual(start.view()), expected(start.view());
        operation(*tuned_, actual);
        operation(*reference_, expected);
        EXPECT_TRUE(rows_match(actual, expected, 1e-6F)) << name << ", " << cols << " columns";
      };
      check("rms_norm", [&](Backend& backend, Rows x) { backend.rms_norm(x, other.row(0).first(cols / 2), 1e-5F, x); });
      check("swiglu", [&](Backend& backend, Rows x) { backend.glu(Nonlinearity::kSilu, x, other); });
      check("geglu", [&](Backend& backend, Rows x) { backend.glu(Nonlinearity::kGeluTanh, x, other); });
      check("clamped", [&](Backend& backend, Rows x) { backend.glu(Nonlinearity::kClampedSwiglu, x, other); });
      check("multiply", [&](Backend& backend, Rows x) { backend.multiply(other, x); });
      check("soft_cap", [&](Backend& backend, Rows x) { backend.soft_cap(x, spread); });
      check("gather",
            [&](Backend& backend, Rows x) { backend.gather_columns(other, std::array{5, 0, 3}, x.slice_cols(1, 3)); });
      check("scale", [&](Backend& backend, Rows x) { backend.scale(x, 0.22F); });
      check("sigmoid_gate", [&](Backend& backend, Rows x) { backend.sigmoid_gate(x, other); });
      check("one gate", [&](Backend& backend, Rows x) { backend.sigmoid_gate(x, other.slice_cols(0, 1)); });
      check("add", [&](Backend& backend, Rows x) { backend.add(other, x); });
      check("add one row", [&](Backend& backend, Rows x) { backend.add({other.data, 5, cols, 0}, x); });
      check("rope", [&](Backend& backend, Rows x) {
        backend.rope(x, static_cast<int>(cols / 2), other.slice_cols(0, cols / 6 * 2));
      });
    }
  }
}

}  // namespace
}  // namespace bitsmith::testing

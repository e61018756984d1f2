// Times the float products of calibration against a BLAS, in turns, on one thread.
// usage: bench_products LIBRARY    a shared library with the CBLAS interface, set to one thread
#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "backend/backend.h"
#include "base/system.h"

namespace {

using namespace bitsmith;

using Sgemm = void (*)(int, int, int, int, int, int, float, const float*, int, const float*, int, float, float*, int);
using Ssyrk = void (*)(int, int, int, int, int, float, const float*, int, float, float*, int);
constexpr int kRowMajor = 101, kPlain = 111, kTransposed = 112, kLower = 122;
constexpr int kRounds = 9;

struct Shape {
  const char* name;
  int rows, cols, depth;
  GemmOptions options;
};

// At the flagship's widths.
constexpr Shape kShapes[] = {
    {"Hessian", 2048, 2048, 1024, {.transpose_a = true, .lower_only = true}},
    {"Projection", 2048, 4096, 2048, {.transpose_b = true}},
    {"Expert", 1024, 512, 2048, {.transpose_b = true}},
    {"Output drift", 512, 2048, 1024, {.transpose_a = true}},
    {"GPTQ update", 64, 128, 1024, {}},
};

RowBuffer random_matrix(int rows, int cols, bool transposed) {
  std::mt19937 generator(rows + cols);
  RowBuffer matrix(transposed ? cols : rows, transposed ? rows : cols);
  std::generate_n(matrix[0], int64_t{rows} * cols,
                  [&] { return std::uniform_real_distribution(-1.F, 1.F)(generator); });
  return matrix;
}

double calls_per_second(FunctionRef<void()> call) {
  const double start = monotonic_seconds();
  int calls = 0;
  for (; monotonic_seconds() - start < 0.1; ++calls) call();
  return calls / (monotonic_seconds() - start);
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

bool compare(const Shape& shape, Backend& backend, Sgemm sgemm, Ssyrk ssyrk) {
  const GemmOptions& options = shape.options;
  const RowBuffer a = random_matrix(shape.rows, shape.depth, options.transpose_a);
  const RowBuffer b =
      options.lower_only ? RowBuffer(a.view()) : random_matrix(shape.depth, shape.cols, options.transpose_b);
  RowBuffer ours(shape.rows, shape.cols), theirs(shape.rows, shape.cols);
  const auto blas = [&] {
    const int a_stride = static_cast<int>(a.cols()), b_stride = static_cast<int>(b.cols());
    if (options.lower_only)
      return ssyrk(kRowMajor, kLower, kTransposed, shape.rows, shape.depth, 1, a[0], a_stride, 0, theirs[0],
                   shape.cols);
    sgemm(kRowMajor, options.transpose_a ? kTransposed : kPlain, options.transpose_b ? kTransposed : kPlain, shape.rows,
          shape.cols, shape.depth, 1, a[0], a_stride, b[0], b_stride, 0, theirs[0], shape.cols);
  };
  std::vector<double> our_rates, their_rates;
  for (int round = 0; round < kRounds; ++round) {
    our_rates.push_back(calls_per_second([&] { backend.gemm(a, b, ours, options); }));
    their_rates.push_back(calls_per_second(blas));
  }
  const double gigaflops = (options.lower_only ? 1e-9 : 2e-9) * shape.rows * shape.cols * shape.depth;
  fmt::print("| {} | {} × {} × {} | {:.0f} | {:.0f} | {:.2f} |\n", shape.name, shape.rows, shape.cols, shape.depth,
             gigaflops * median(our_rates), gigaflops * median(their_rates), median(our_rates) / median(their_rates));
  return std::abs(ours[shape.rows - 1][0] - theirs[shape.rows - 1][0]) < 1e-2F;
}

}  // namespace

int main(int argc, char** argv) {
  void* library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : nullptr;
  const auto sgemm = reinterpret_cast<Sgemm>(library != nullptr ? dlsym(library, "cblas_sgemm") : nullptr);
  const auto ssyrk = reinterpret_cast<Ssyrk>(library != nullptr ? dlsym(library, "cblas_ssyrk") : nullptr);
  if (sgemm == nullptr || ssyrk == nullptr) {
    fmt::print(stderr, "usage: bench_products LIBRARY, a shared library with cblas_sgemm and cblas_ssyrk\n");
    return 2;
  }
  ThreadPool pool(1);
  const auto backend = make_backend("cpu", pool);
  fmt::print("| Product | Shape | bitsmith, GFLOP/s | BLAS | Ratio |\n| --- | --- | ---: | ---: | ---: |\n");
  for (const Shape& shape : kShapes) {
    if (compare(shape, *backend, sgemm, ssyrk)) continue;
    fmt::print(stderr, "the two results differ\n");
    return 1;
  }
}

// Times the decode kernels on weights that stay in the cache and on weights that come from memory, in turns, on all
// threads. Memory alone bounds a kernel that is well faster on the former. BITSMITH_ISA chooses the kernels.
// usage: bench_decode_kernels
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "backend/backend.h"
#include "base/system.h"
#include "quant/quantizer.h"

namespace {

using namespace bitsmith;

constexpr int64_t kRows = 256, kCols = 2048, kCopies = 3000;
constexpr int kRounds = 9;

// Zeros would have scales so small that their products are subnormal, and slow.
RowBuffer varied_rows(int64_t rows) {
  RowBuffer values(rows, kCols);
  for (int64_t i = 0; i < rows * kCols; ++i) values[0][i] = std::sin(static_cast<float>(i));
  return values;
}

// Each task takes copy number task mod `distinct`.
double gigabytes_per_second(const std::vector<AffineMatrix>& copies, int64_t distinct, Backend& backend) {
  const RowBuffer x = varied_rows(1);
  const double start = monotonic_seconds();
  backend.pool().parallel_for(kCopies, [&](int64_t task, int) {
    float y[kRows];
    backend.matmul(copies[task % distinct].view(), x, {y, 1, kRows}, {Activations::kInt8, Phase::kDecode});
  });
  return static_cast<double>(kCopies * copies.front().view().bytes()) / (monotonic_seconds() - start) / 1e9;
}

}  // namespace

int main() {
  ThreadPool pool;
  const auto backend = make_backend("cpu", pool);
  fmt::print("{}, {} threads, {} kernels\n\n| Bits | Cached, GB/s | From memory | Ratio | Range |\n", processor_name(),
             pool.size(), backend->name());
  fmt::print("| ---: | ---: | ---: | ---: | --- |\n");
  for (const int bits : {4, 5, 6}) {
    const std::vector<AffineMatrix> copies(
        kCopies, quantize_matrix(varied_rows(kRows), {bits, 64}, DType::kBf16, Method::kRtn).matrix);
    std::vector<double> cached, uncached, ratios;
    for (int round = 0; round < kRounds; ++round) {
      cached.push_back(gigabytes_per_second(copies, 1, *backend));
      uncached.push_back(gigabytes_per_second(copies, kCopies, *backend));
      ratios.push_back(cached.back() / uncached.back());
    }
    for (std::vector<double>* values : {&cached, &uncached, &ratios}) std::ranges::sort(*values);
    fmt::print("| {} | {:.1f} | {:.1f} | {:.2f} | {:.2f} to {:.2f} |\n", bits, cached[kRounds / 2],
               uncached[kRounds / 2], ratios[kRounds / 2], ratios.front(), ratios.back());
  }
}

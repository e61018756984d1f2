// The machine's memory bandwidth, which bounds decoding: the best rate at which threads can sum a large array.
// usage: bench_bandwidth [THREADS]
#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>

#include "base/system.h"
#include "base/thread_pool.h"

namespace {

using namespace bitsmith;

// As wide as a register: GCC passes a wider one through the stack, which is slower than memory.
using Vector = uint64_t __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
using CacheLine = std::array<Vector, 64 / sizeof(Vector)>;
constexpr int64_t kBytes = int64_t{2} << 30;

// A core may draw more from memory on several streams than on one.
double bytes_per_second(const CacheLine* data, int64_t streams, ThreadPool& pool) {
  // An odd length keeps the streams out of each other's cache sets.
  const int64_t lines = (kBytes / 64 / pool.size() / streams - 64) | 1;
  static std::atomic<uint64_t> result;
  const double start = monotonic_seconds();
  pool.parallel_for(pool.size(), [&](int64_t part, int) {
    Vector sum{};
    for (const CacheLine *line = data + part * streams * lines, *end = line + lines; line < end; ++line) {
      for (int64_t stream = 0; stream < streams; ++stream) {
        for (const Vector& piece : line[stream * lines]) sum += piece;
      }
    }
    for (size_t lane = 0; lane < sizeof(Vector) / 8; ++lane) result += sum[lane];
  });
  return static_cast<double>(64 * lines * streams * pool.size()) / (monotonic_seconds() - start);
}

}  // namespace

int main(int argc, char** argv) {
  ThreadPool pool(argc > 1 ? static_cast<int>(std::strtol(argv[1], nullptr, 10)) : 0);
  void* data = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (data == MAP_FAILED) return 1;
#if defined(MADV_HUGEPAGE)
  madvise(data, kBytes, MADV_HUGEPAGE);
#endif
  std::memset(data, 1, kBytes);
  double best = 0;
  for (int trial = 0; trial < 16; ++trial) {
    best = std::max(best, bytes_per_second(static_cast<const CacheLine*>(data), 1 << trial % 4, pool));
  }
  fmt::print("bandwidth: {:.1f} GB/s on {} threads\n", best / 1e9, pool.size());
}

#include "job/machine_rates.h"

#include <algorithm>
#include <random>
#include <utility>

#include "base/system.h"
#include "quant/quantizer.h"

namespace bitsmith {

namespace {

// For one core of a recent processor, by Unit.
constexpr double kUsualRates[] = {4e10, 4e10, 4e10, 8e10, 8e10, 3e8, 1e8};

RowBuffer random_rows(int64_t rows, int64_t cols) {
  std::minstd_rand random(1);
  RowBuffer values(rows, cols);
  std::generate_n(values[0], rows * cols, [&] { return static_cast<float>(random()) * 0x1p-30F - 1; });
  return values;
}

// The best of many short trials, since the first ones find the caches cold.
double best_rate(int64_t amount, FunctionRef<void()> work) {
  constexpr double kSecondsOfTrials = 0.05;
  double least = 1, now = thread_cpu_seconds();
  for (const double end = now + kSecondsOfTrials; now < end;) {
    work();
    const double start = std::exchange(now, thread_cpu_seconds());
    least = std::min(least, now - start);
  }
  return static_cast<double>(amount) / std::max(least, 1e-7);
}

}  // namespace

Work& Work::operator+=(const Work& other) {
  for (const auto kind : {&Work::products, &Work::mixed, &Work::shorts, &Work::bytes, &Work::decoding, &Work::rounded,
                          &Work::searched, &Work::waiting}) {
    this->*kind += other.*kind;
  }
  return *this;
}

double MachineRates::seconds(const Work& work) {
  // The small products of a pass, and the steps between them, go at the pace of floats.
  constexpr double kBf16Share = 0.6;
  return seconds(Unit::kProduct, work.products + (1 - kBf16Share) * work.mixed) +
         seconds(Unit::kBf16Product, kBf16Share * work.mixed) + seconds(Unit::kInt16Product, work.shorts) +
         seconds(Unit::kInt8Product, work.bytes) + seconds(Unit::kDecode, work.decoding) +
         seconds(Unit::kRound, work.rounded) + seconds(Unit::kSearch, work.searched) + work.waiting;
}

double MachineRates::bulk_seconds(const Work& work) {
  // The share of the CPU's own time for products that stays with it: the steps between them, and the small ones.
  constexpr double kLeftOnCpu = 0.25;
  if (backend_.device() == nullptr) return seconds(work);
  if (!exact_device_rate_) exact_device_rate_ = measure_on_device(Activations::kFloat);
  if (!rounded_device_rate_) rounded_device_rate_ = measure_on_device(Activations::kInt8);
  Work left = work;
  for (const auto kind : {&Work::products, &Work::mixed, &Work::shorts, &Work::bytes}) left.*kind *= kLeftOnCpu;
  return seconds(left) + (work.products + work.shorts) / *exact_device_rate_ +
         (work.mixed + work.bytes) / *rounded_device_rate_;
}

// By the clock and with the copying, on ever larger products until one takes long enough to time.
double MachineRates::measure_on_device(Activations activations) const {
  constexpr int64_t kLargest = 2048;
  constexpr double kLongEnough = 0.02;
  for (int64_t size = 256;; size *= 2) {
    const RowBuffer x = random_rows(size, size);
    const MatrixView weights = dense_view(x);
    const DeviceHold held = backend_.hold({&weights, 1});
    RowBuffer y(size, size);
    double least = 1e9;
    // The first trial also sends the weights, and may compile a kernel.
    for (int trial = 0; trial < 3; ++trial) {
      const double start = monotonic_seconds();
      backend_.matmul(weights, x, y, {.activations = activations, .bulk = true});
      least = std::min(least, monotonic_seconds() - start);
    }
    const bool next_fits =
        size < kLargest && 8 * int64_t{sizeof(float)} * (2 * size) * (2 * size) <= backend_.device()->memory;
    if (least >= kLongEnough || !next_fits) return real(size * size * size) / least;
  }
}

double MachineRates::seconds(Unit unit, double amount) {
  constexpr double kWorthMeasuring = 1;
  const auto index = static_cast<size_t>(unit);
  std::optional<double>& rate = rates_[index];
  if (!rate && amount / kUsualRates[index] < kWorthMeasuring) return amount / kUsualRates[index];
  if (!rate) rate = measure(unit);
  return amount / *rate;
}

double MachineRates::measure(Unit unit) const {
  // One thread's, on matrices that add little to the job's memory. Threads past the cores add nothing.
  constexpr int64_t kRows = 256, kCols = 1024, kDecodeRows = 12;
  const int threads = std::min(backend_.pool().size(), usable_cores());
  const RowBuffer values = random_rows(kRows, kCols);
  const auto quantize = [&](Method method) { return quantize_matrix(values, {}, DType::kBf16, method).matrix; };
  if (unit == Unit::kRound || unit == Unit::kSearch) {
    return threads * best_rate(kRows * kCols, [&] { quantize(unit == Unit::kRound ? Method::kRtn : Method::kSearch); });
  }
  const AffineMatrix weights = quantize(Method::kRtn);
  const int64_t rows = unit == Unit::kDecode ? kDecodeRows : kRows;
  constexpr Activations kActivations[] = {Activations::kFloat, Activations::kBf16, Activations::kInt16,
                                          Activations::kInt8, Activations::kInt8};
  const Mode mode{kActivations[static_cast<int>(unit)], unit == Unit::kDecode ? Phase::kDecode : Phase::kPrompt};
  RowBuffer out(rows, kRows);
  ThreadPool alone(1);
  const std::unique_ptr<Backend> backend = make_backend(backend_.name() == "reference" ? "reference" : "cpu", alone);
  return threads * best_rate(rows * kRows * kCols,
                             [&] { backend->matmul(weights.view(), values.view().slice_rows(0, rows), out, mode); });
}

}  // namespace bitsmith

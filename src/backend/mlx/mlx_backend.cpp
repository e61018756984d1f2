#include "backend/mlx/mlx_backend.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/log.h"

namespace bitsmith {

namespace {

int64_t float_bytes(ConstRows x) { return x.rows * x.cols * int64_t{sizeof(float)}; }

class MlxSum final : public DeviceSum {
 public:
  MlxSum(const MlxDevice& device, DeviceArray sum, MlxDevice::Landing landing)
      : array(std::move(sum)), device_(device), landing_(landing) {}

  void add_to(Rows c) override { device_.download(array, c, landing_); }

  const DeviceArray array;

 private:
  const MlxDevice& device_;
  MlxDevice::Landing landing_;
};

class MlxRows final : public DeviceRows {
 public:
  MlxRows(const MlxDevice& device, int64_t rows, int64_t cols, bool exact, DeviceHold room)
      : device_(device),
        x_(device.allocate(plugin::Type::kBf16, {rows, cols})),
        exact_(exact),
        room_(std::move(room)) {}

  void write(int64_t first_row, ConstRows x) override {
    device_.pool().for_each_row(x.rows, x.cols, [&](int64_t row) {
      encode_floats(DType::kBf16, x.row(row), x_.bytes + 2 * (first_row + row) * x.cols);
    });
  }

  void add_squares(std::span<const WeightedRows> choices, std::span<const Rows> sums) override {
    std::vector<uint32_t> rows, segments;
    std::vector<float> factors;
    std::vector<Rows> filled;
    for (size_t i = 0; i < choices.size(); ++i) {
      if (choices[i].rows.empty()) continue;
      segments.push_back(rows.size());
      rows.insert(rows.end(), choices[i].rows.begin(), choices[i].rows.end());
      segments.push_back(rows.size());
      for (const float weight : choices[i].weights) factors.push_back(std::sqrt(weight));
      filled.push_back(sums[i]);
    }
    if (filled.empty()) return;
    const DeviceArray squares = device_.run(&plugin::Api::hessians, exact_, x_.array.get(), device_.upload(rows).get(),
                                            device_.upload(factors).get(), device_.upload(segments, 2).get());
    for (int64_t i = 0; i < std::ssize(filled); ++i) {
      device_.download(squares, filled[i], {.accumulate = true, .lower_only = true, .index = i});
    }
  }

 private:
  const MlxDevice& device_;
  MlxDevice::Blank x_;
  bool exact_;
  DeviceHold room_;
};

// The picks that go to some of the experts, as plugin::ExpertCall has them.
struct SortedPicks {
  SortedPicks(const Routing& routing, int64_t first_expert, int64_t count) {
    std::vector<uint32_t> order(routing.experts.size());
    std::iota(order.begin(), order.end(), 0);
    std::erase_if(order, [&](uint32_t pick) {
      return routing.experts[pick] < first_expert || routing.experts[pick] >= first_expert + count;
    });
    std::ranges::stable_sort(order, {}, [&](uint32_t pick) { return routing.experts[pick]; });
    places.assign(routing.experts.size(), order.size());
    for (const uint32_t pick : order) {
      places[pick] = rows.size();
      rows.push_back(pick / routing.top_k);
      experts.push_back(routing.experts[pick] - first_expert);
      shares.push_back(routing.weights[pick]);
    }
  }

  std::vector<uint32_t> rows, experts, places;
  std::vector<float> shares;
};

}  // namespace

MlxBackend::MlxBackend(ThreadPool& pool, DeviceRules rules, std::function<MlxDevice()> open)
    : CpuBackend(active_isa(), pool, default_blas()), rules_(rules), open_(std::move(open)) {}

const MlxDevice* MlxBackend::opened(bool announce) const {
  std::call_once(open_once_, [&] {
    try {
      name_ = fmt::format("{}+{}", device_.emplace(open_()).info().kind, CpuBackend::name());
      if (announce && device_->info().kind != "mlx-cpu") note("Long prompts run on {}", device_->info().model);
    } catch (const Error& error) {
      why_no_gpu_ = error.what();
      // No plug-in or no GPU is the usual case, but one that fails is news.
      if (announce && error.kind() == ErrorKind::kIo) warn("{}", why_no_gpu_);
    }
  });
  return device_ ? &*device_ : nullptr;
}

std::string_view MlxBackend::name() const { return opened() != nullptr ? name_ : CpuBackend::name(); }

std::string MlxBackend::description() const {
  return opened() != nullptr ? fmt::format("{} ({})", device_->info().model, name_) : Backend::description();
}

std::string MlxBackend::why_no_gpu() const { return opened() != nullptr ? "" : why_no_gpu_; }

void MlxBackend::set_device_budget(DeviceBudget budget) {
  if (opened() != nullptr) device_->set_budget(budget);
}

const MlxDevice* MlxBackend::device_for(int64_t multiply_adds, int64_t copied_bytes) const {
  const double least =
      std::max({1.0, rules_.least_work, rules_.least_work_per_byte * static_cast<double>(copied_bytes)});
  return static_cast<double>(multiply_adds) >= least ? opened(true) : nullptr;
}

bool MlxBackend::is_long(int64_t rows, Mode mode) const {
  return mode.phase == Phase::kPrompt && (mode.bulk || rows >= rules_.least_prompt_rows);
}

bool MlxBackend::is_exact(Activations activations) const {
  return !rules_.allows_tf32 || activations == Activations::kFloat || activations == Activations::kInt16;
}

int64_t MlxBackend::upload_bytes(std::span<const MatrixView> stack) const {
  return stack.empty() || weights_.is_held(stack) ? 0 : std::ssize(stack) * device_bytes(stack);
}

std::unique_ptr<DeviceRows> MlxBackend::keep_rows(int64_t rows, int64_t cols) {
  DeviceHold room = opened() != nullptr ? weights_.reserve(2 * rows * cols, *device_) : nullptr;
  if (!room) return nullptr;
  return std::make_unique<MlxRows>(*device_, rows, cols, is_exact(Activations::kBf16), std::move(room));
}

void MlxBackend::matmul(ConstRows x, std::span<const Product> products, Mode mode) {
  if (!is_long(x.rows, mode)) return CpuBackend::matmul(x, products, mode);
  int64_t work = 0, bytes = float_bytes(x);
  for (const Product& product : products) {
    work += x.rows * x.cols * product.y.cols;
    bytes += float_bytes(product.y) + upload_bytes({product.weight, 1});
  }
  const MlxDevice* device = device_for(work, bytes);
  if (device == nullptr) return CpuBackend::matmul(x, products, mode);
  const DeviceArray input = device->upload(x);
  for (const Product& product : products) {
    const DeviceWeights weights = weights_.get({product.weight, 1}, 0, 1, *device, *this);
    const plugin::Weights view = weights.view();
    device->download(device->run(&plugin::Api::project, is_exact(mode.activations), input.get(), &view), product.y, {});
  }
}

void MlxBackend::gemm(ConstRows a, ConstRows b, Rows c, const GemmOptions& options) {
  const bool is_square = a.data == b.data && a.rows == b.rows && a.cols == b.cols && a.stride == b.stride;
  const bool stays = options.accumulate && options.pending != nullptr;
  const MlxDevice* device =
      device_for(c.rows * c.cols * (options.transpose_a ? a.rows : a.cols),
                 float_bytes(a) + (is_square ? 0 : float_bytes(b)) + (stays ? 0 : float_bytes(c)));
  if (device == nullptr) return CpuBackend::gemm(a, b, c, options);
  const DeviceArray left = device->upload(a), right = is_square ? left : device->upload(b);
  const auto* earlier = stays ? static_cast<const MlxSum*>(options.pending->get()) : nullptr;
  DeviceArray sum = device->run(&plugin::Api::product, is_exact(options.rounding), left.get(), options.transpose_a,
                                right.get(), options.transpose_b, earlier != nullptr ? earlier->array.get() : nullptr);
  const MlxDevice::Landing landing{options.accumulate, options.lower_only, options.alpha};
  if (!stays) return device->download(sum, c, landing);
  *options.pending = std::make_unique<MlxSum>(*device, std::move(sum), landing);
}

void MlxBackend::add_experts(const Experts& experts, const Routing& routing, ConstRows x, Rows y, Mode mode) {
  const int64_t all = std::ssize(experts.gate), width = experts.gate[0].rows;
  const int64_t work = std::ssize(routing.experts) * width * ((experts.up.empty() ? 1 : 2) * x.cols + y.cols);
  const MlxDevice* device = !is_long(x.rows, mode)
                                ? nullptr
                                : device_for(work, float_bytes(x) + float_bytes(y) + upload_bytes(experts.gate) +
                                                       upload_bytes(experts.up) + upload_bytes(experts.down));
  if (device == nullptr) return CpuBackend::add_experts(experts, routing, x, y, mode);

  // The device may hold a piece of one stack as floats.
  const int64_t largest = width * std::max(x.cols, y.cols) * int64_t{sizeof(float)};
  const int64_t at_once = std::clamp<int64_t>(device->budget().piece_bytes / largest, 1, all);
  const DeviceArray input = device->upload(x);
  DeviceArray sum;
  for (int64_t first = 0; first < all; first += at_once) {
    const int64_t count = std::min(at_once, all - first);
    const SortedPicks picks(routing, first, count);
    if (picks.rows.empty()) continue;
    const auto piece = [&](std::span<const MatrixView> stack) {
      return stack.empty() ? DeviceWeights() : weights_.get(stack, first, count, *device, *this);
    };
    const auto bias = [&](std::span<const float> values) {
      const int64_t outputs = std::ssize(values) / all;
      return values.empty() ? nullptr : device->upload(ConstRows(&values[first * outputs], count, outputs));
    };
    const DeviceWeights gate = piece(experts.gate), up = piece(experts.up), down = piece(experts.down);
    const DeviceArray rows = device->upload(picks.rows), chosen = device->upload(picks.experts),
                      shares = device->upload(picks.shares), places = device->upload(picks.places, routing.top_k);
    const DeviceArray gate_bias = bias(experts.gate_bias), up_bias = bias(experts.up_bias),
                      down_bias = bias(experts.down_bias);
    const plugin::ExpertCall call{input.get(),     rows.get(),    chosen.get(),    shares.get(),
                                  places.get(),    gate.view(),   up.view(),       down.view(),
                                  gate_bias.get(), up_bias.get(), down_bias.get(), experts.nonlinearity};
    sum = device->run(&plugin::Api::experts, is_exact(mode.activations), &call, sum.get());
  }
  device->download(sum, y, {.accumulate = true});
}

void MlxBackend::attention(const AttentionShape& shape, std::span<const AttentionSlice> slices, ConstRows q,
                           ConstRows k, ConstRows v, Rows out, Mode mode) {
  if (!is_long(q.rows, mode) || shape.mask != nullptr) return CpuBackend::attention(shape, slices, q, k, v, out, mode);
  std::vector<plugin::SequenceRows> sequences;
  int64_t seen = 0, work = 0;
  for (const AttentionSlice& slice : slices) {
    const int64_t past = slice.position - shape.first_visible(slice.position),
                  middle = slice.position + slice.length / 2;
    sequences.push_back({static_cast<int32_t>(past), static_cast<int32_t>(slice.length)});
    seen += past + slice.length;
    work += slice.length * (middle + 1 - shape.first_visible(middle)) * (q.cols + out.cols);
  }
  const MlxDevice* device =
      device_for(work, float_bytes(q) + float_bytes(out) + seen * (k.cols + v.cols) * int64_t{sizeof(float)});
  if (device == nullptr) return CpuBackend::attention(shape, slices, q, k, v, out, mode);

  DeviceArray keys, values;
  if (std::ranges::all_of(slices, &AttentionSlice::transient)) {
    keys = device->upload(k, shape.kv_heads);
    values = device->upload(v, shape.kv_heads);
  } else {
    const MlxDevice::Blank all_keys = device->allocate(plugin::Type::kF32, {seen, shape.kv_heads, shape.head_dim});
    const MlxDevice::Blank all_values =
        device->allocate(plugin::Type::kF32, {seen, shape.kv_heads, shape.value_size()});
    cpu_extend_caches(cpu_, shape, slices, k, v, all_keys.rows(seen, k.cols), all_values.rows(seen, v.cols), mode);
    keys = all_keys.array;
    values = all_values.array;
  }
  const DeviceArray queries = device->upload(q, shape.heads),
                    sinks = shape.sinks.empty() ? nullptr : device->upload(shape.sinks);
  const plugin::AttentionCall call{queries.get(), keys.get(),       values.get(),
                                   sinks.get(),   sequences.data(), static_cast<int32_t>(sequences.size()),
                                   shape.window,  shape.scale};
  device->download(device->run(&plugin::Api::attend, is_exact(mode.activations), &call), out, {});
}

}  // namespace bitsmith

#include "backend/reference/reference_backend.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/constants.h"
#include "format/float_modes.h"

namespace bitsmith {

namespace {

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

double plain_dot(const float* a, const float* b, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += double{a[i]} * b[i];
  return sum;
}

void plain_softmax(std::vector<double>& values) {
  const double largest = *std::max_element(values.begin(), values.end());
  double sum = 0;
  for (double& value : values) sum += value = std::exp(value - largest);
  for (double& value : values) value /= sum;
}

void round_to_grid(Rows x, int64_t group, float steps) {
  for (int64_t r = 0; r < x.rows; ++r) {
    for (int64_t first = 0; first < x.cols; first += group) {
      const std::span<float> values = x.row(r).subspan(first, std::min(group, x.cols - first));
      float largest = kSmallestInt8Range;
      for (const float value : values) largest = std::max(largest, std::abs(value));
      for (float& value : values) value = std::nearbyint(value * (steps / largest)) * (largest / steps);
    }
  }
}

// From the first draft on, `state` points to a copy.
void divert_drafts(int64_t row, int64_t first_draft, int64_t floats, float*& state, std::vector<float>& copy) {
  if (row != first_draft) return;
  copy.assign(state, state + floats);
  state = copy.data();
}

class ReferenceBackend final : public Backend {
 public:
  using Backend::matmul;

  explicit ReferenceBackend(ThreadPool& pool) : pool_(pool) {}

  std::string_view name() const override { return "reference"; }
  ThreadPool& pool() const override { return pool_; }

  void decode(const MatrixView& weight, int64_t first_row, Rows out) override { decode_rows(weight, first_row, out); }

  void matmul(ConstRows x, std::span<const Product> products, Mode mode) override {
    for (const Product& product : products) {
      RowBuffer input(x);
      const auto* affine = std::get_if<Affine>(&product.weight->data);
      if ((affine != nullptr || product.weight->is_mxfp4()) && mode.activations == Activations::kInt8)
        round_to_grid(input, affine != nullptr ? std::min(affine->spec.group, kLargestInt8Group) : kMxfp4->group, 127);
      pool_.parallel_for(product.weight->rows, [&](int64_t out, int) {
        RowBuffer weights(1, x.cols);
        decode_rows(*product.weight, out, weights);
        for (int64_t r = 0; r < x.rows; ++r) {
          product.y[r][out] = static_cast<float>(plain_dot(weights[0], input[r], x.cols));
        }
      });
    }
  }

  void matmul_by_head(std::span<const MatrixView> weights, ConstRows x, Rows y, Mode mode) override {
    for (int64_t r = 0; r < x.rows; ++r) {
      matmul(weights[r % std::ssize(weights)], x.slice_rows(r, 1), y.slice_rows(r, 1), mode);
    }
  }

  void gemm(ConstRows a, ConstRows b, Rows c, const GemmOptions& options) override {
    const int64_t depth = options.transpose_a ? a.rows : a.cols;
    pool_.parallel_for(c.rows, [&](int64_t i, int) {
      for (int64_t j = 0; j < c.cols; ++j) {
        double sum = 0;
        for (int64_t k = 0; k < depth; ++k) {
          sum += double{options.transpose_a ? a[k][i] : a[i][k]} * (options.transpose_b ? b[j][k] : b[k][j]);
        }
        c[i][j] = static_cast<float>(options.alpha * sum + (options.accumulate ? c[i][j] : 0));
      }
    });
  }

  void route(ConstRows logits, int top_k, bool renormalize, Routing& routing) override {
    routing = {top_k, {}, {}};
    for (int64_t r = 0; r < logits.rows; ++r) {
      std::vector<double> shares(logits[r], logits[r] + logits.cols);
      plain_softmax(shares);
      std::vector<int> order(logits.cols);
      std::iota(order.begin(), order.end(), 0);
      std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return logits[r][a] > logits[r][b]; });
      order.resize(top_k);
      double total = 0;
      for (const int expert : order) total += shares[expert];
      for (const int expert : order) {
        routing.experts.push_back(expert);
        routing.weights.push_back(static_cast<float>(shares[expert] / (renormalize ? total : 1)));
      }
    }
  }

  void route_by_sigmoid(ConstRows logits, int top_k, const SigmoidChoice& choice, Routing& routing) override {
    routing = {top_k, {}, {}};
    const int64_t size = logits.cols / choice.groups;
    for (int64_t r = 0; r < logits.rows; ++r) {
      const auto score = [&](int64_t expert) { return logistic(logits[r][expert]) + choice.bias[expert]; };
      std::vector<int> order(logits.cols), groups(choice.groups);
      std::iota(order.begin(), order.end(), 0);
      std::iota(groups.begin(), groups.end(), 0);
      std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return score(a) > score(b); });
      std::vector<double> sums(choice.groups);
      std::vector<int> seen(choice.groups);
      for (const int expert : order) sums[expert / size] += seen[expert / size]++ < 2 ? score(expert) : 0;
      std::stable_sort(groups.begin(), groups.end(), [&](int a, int b) { return sums[a] > sums[b]; });
      groups.resize(choice.top_groups);
      std::stable_partition(order.begin(), order.end(),
                            [&](int expert) { return std::ranges::count(groups, expert / size) > 0; });
      for (const int expert : std::span(order).first(top_k)) {
        routing.experts.push_back(expert);
        routing.weights.push_back(static_cast<float>(logistic(logits[r][expert])));
      }
    }
  }

  void add_experts(const Experts& experts, const Routing& routing, ConstRows x, Rows y, Mode mode) override {
    pool_.parallel_for(x.rows, [&](int64_t r, int) {
      RowBuffer gate(1, experts.gate[0].rows), up(1, gate.cols()), out(1, y.cols);
      for (int64_t pick = r * routing.top_k; pick < (r + 1) * routing.top_k; ++pick) {
        const int expert = routing.experts[pick];
        const auto project = [&](const MatrixView& weight, std::span<const float> bias, ConstRows in, Rows to) {
          matmul(weight, in, to, mode);
          if (!bias.empty()) add({&bias[expert * to.cols], 1, to.cols}, to);
        };
        project(experts.gate[expert], experts.gate_bias, x.slice_rows(r, 1), gate);
        if (!experts.up.empty()) project(experts.up[expert], experts.up_bias, x.slice_rows(r, 1), up);
        glu(experts.nonlinearity, gate, experts.up.empty() ? ConstRows() : up);
        project(experts.down[expert], experts.down_bias, gate, out);
        for (int64_t c = 0; c < y.cols; ++c) y[r][c] += routing.weights[pick] * out[0][c];
      }
    });
  }

  void rms_norm(ConstRows x, std::span<const float> gain, float epsilon, Rows y) override {
    const int64_t width = std::ssize(gain);
    for (int64_t r = 0; r < x.rows; ++r) {
      for (int64_t first = 0; first < x.cols; first += width) {
        const float* in = x[r] + first;
        const double scale = 1 / std::sqrt(plain_dot(in, in, width) / static_cast<double>(width) + epsilon);
        for (int64_t i = 0; i < width; ++i) y[r][first + i] = static_cast<float>(in[i] * scale * gain[i]);
      }
    }
  }

  void glu(Nonlinearity f, Rows gate, ConstRows up) override {
    update(gate, [&](double x, int64_t r, int64_t c) {
      if (f == Nonlinearity::kClampedSwiglu) {
        x = std::min<double>(x, kSwigluLimit);
        return x * logistic(kSwigluSlope * x) * (std::clamp(up[r][c], -kSwigluLimit, kSwigluLimit) + 1.0);
      }
      const double factor = up.rows > 0 ? up[r][c] : 1;
      if (f == Nonlinearity::kReluSquared) return x * std::max(x, 0.0) * factor;
      return x * logistic(f == Nonlinearity::kSilu ? x : kGeluLinear * x + kGeluCubic * x * x * x) * factor;
    });
  }

  void sigmoid_gate(Rows x, ConstRows gate) override {
    update(x, [&](double value, int64_t r, int64_t c) { return value * logistic(gate[r][gate.cols == 1 ? 0 : c]); });
  }

  void add(ConstRows x, Rows y) override {
    update(y, [&](double value, int64_t r, int64_t c) { return value + x[r][c]; });
  }

  void multiply(ConstRows x, Rows y) override {
    update(y, [&](double value, int64_t r, int64_t c) { return value * x[r][c]; });
  }

  void soft_cap(Rows x, float cap) override {
    update(x, [&](double value, int64_t, int64_t) { return cap * std::tanh(value / cap); });
  }

  void gather_columns(ConstRows x, std::span<const int32_t> order, Rows y) override {
    update(y, [&](double, int64_t r, int64_t c) { return x[r][order[c]]; });
  }

  void copy(ConstRows x, Rows y) override { copy_rows(x, y); }

  void scale(Rows x, float factor) override {
    update(x, [&](double value, int64_t, int64_t) { return value * factor; });
  }

  void fill(Rows x, float value) override { fill_rows(x, value); }

  void rope(Rows x, int head_dim, ConstRows turns) override {
    const int64_t pairs = turns.cols / 2;
    for (int64_t r = 0; r < x.rows; ++r) {
      for (int64_t first = 0; first < x.cols; first += head_dim) {
        float* values = x[r] + first;
        for (int64_t i = 0; i < pairs; ++i) {
          const double u = values[i], v = values[i + pairs], cosine = turns[r][i], sine = turns[r][i + pairs];
          values[i] = static_cast<float>(u * cosine - v * sine);
          values[i + pairs] = static_cast<float>(v * cosine + u * sine);
        }
      }
    }
  }

  void attention(const AttentionShape& shape, std::span<const AttentionSlice> slices, ConstRows q, ConstRows k,
                 ConstRows v, Rows out, Mode mode) override {
    constexpr int64_t kBlock = KvCache::kBlockPositions;
    const int64_t width = k.cols, dim = shape.head_dim, values = shape.value_size();
    const auto store = [&](std::span<const float> heads, float* to) {
      std::ranges::copy(heads, to);
      if (mode.kv_bits() == 32) return;
      round_to_grid({to, shape.kv_heads, std::ssize(heads) / shape.kv_heads}, kKvStrip, kv_steps(mode.kv_bits()));
    };
    int64_t row = 0;
    for (const AttentionSlice& slice : slices) {
      const int64_t end = slice.position + slice.length;
      slice.cache->prepare(slice.position, end, kBlock * 2 * width * int64_t{sizeof(float)});
      // A position holds its keys, then its values.
      const auto entry = [&](int64_t position) {
        return reinterpret_cast<float*>(slice.cache->block(position / kBlock)) + position % kBlock * 2 * width;
      };
      for (int64_t position = slice.position; position < end; ++position, ++row) {
        store(k.row(row), entry(position));
        store(v.row(row), entry(position) + width);
        const int64_t first = shape.first_visible(position);
        for (int64_t head = 0; head < shape.heads; ++head) {
          const int64_t kv_head = head / (shape.heads / shape.kv_heads);
          std::vector<double> shares;
          for (int64_t p = first; p <= position; ++p) {
            const bool seen =
                shape.mask == nullptr || (shape.mask[row * shape.mask_stride + p / 64] >> p % 64 & 1) != 0;
            shares.push_back(seen ? plain_dot(q[row] + head * dim, entry(p) + kv_head * dim, dim) * shape.scale
                                  : -HUGE_VAL);
          }
          if (!shape.sinks.empty()) shares.push_back(shape.sinks[head]);
          plain_softmax(shares);
          for (int64_t i = 0; i < values; ++i) {
            double sum = 0;
            for (int64_t p = first; p <= position; ++p)
              sum += shares[p - first] * entry(p)[width + kv_head * values + i];
            out[row][head * values + i] = static_cast<float>(sum);
          }
        }
      }
      slice.cache->drop_before(shape.first_visible(end - slice.drafts));
    }
  }

  void convolve(ConstRows taps, std::span<const ConvolutionSlice> slices, ConstRows x, Rows out) override {
    int64_t row = 0;
    std::vector<float> tail;
    for (ConvolutionSlice slice : slices) {
      for (int64_t t = 0; t < slice.length; ++t, ++row) {
        divert_drafts(t, slice.length - slice.drafts, (taps.rows - 1) * x.cols, slice.tail, tail);
        for (int64_t c = 0; c < x.cols; ++c) out[row][c] = static_cast<float>(slide(taps, slice.tail, c, x[row][c]));
      }
    }
  }

  void delta_net(const DeltaNet& net, std::span<const DeltaSlice> slices, const DeltaInputs& inputs,
                 Rows out) override {
    int64_t row = 0;
    std::vector<float> tail, states;
    for (DeltaSlice slice : slices) {
      for (int64_t t = 0; t < slice.length; ++t, ++row) {
        divert_drafts(t, slice.length - slice.drafts, (net.conv_width - 1) * net.channels(), slice.conv_tail, tail);
        divert_drafts(t, slice.length - slice.drafts, out.cols * net.key_dim, slice.state, states);
        for (int64_t c = 0; c < net.channels(); ++c) {
          float& value = inputs.qkv[row][c];
          const double sum = slide({net.conv.data(), net.conv_width, net.channels()}, slice.conv_tail, c, value);
          value = static_cast<float>(sum * logistic(sum));
        }
        for (int64_t head = 0; head < net.value_heads; ++head) {
          float* state = slice.state + head * net.key_dim * net.value_dim;
          delta_step(net, head, inputs, row, state, out[row] + head * net.value_dim);
        }
      }
    }
    rms_norm(out, net.norm_gain, net.norm_epsilon, out);
    update(out, [&](double value, int64_t r, int64_t c) {
      return value * (net.sigmoid_gate ? 1 : inputs.z[r][c]) * logistic(inputs.z[r][c]);
    });
  }

  void scan(const StateSpace& space, std::span<const ScanSlice> slices, ConstRows xbc, ConstRows dt,
            Rows out) override {
    const int64_t size = space.state_dim;
    int64_t row = 0;
    std::vector<float> states;
    for (ScanSlice slice : slices) {
      for (int64_t t = 0; t < slice.length; ++t, ++row) {
        divert_drafts(t, slice.length - slice.drafts, space.width() * size, slice.state, states);
        for (int64_t channel = 0; channel < space.width(); ++channel) {
          const int64_t head = channel / space.head_dim;
          const float *b = xbc[row] + space.width() + head / (space.heads / space.groups) * size,
                      *c = b + space.groups * size;
          const double step = std::clamp<double>(softplus(double{dt[row][head]} + space.dt_bias[head]),
                                                 space.least_step, space.most_step);
          const double decay = std::exp(-step * std::exp(double{space.a_log[head]})), x = xbc[row][channel];
          float* state = slice.state + channel * size;
          for (int64_t i = 0; i < size; ++i) state[i] = static_cast<float>(decay * state[i] + step * x * b[i]);
          out[row][channel] = static_cast<float>(plain_dot(state, c, size) + space.skip[head] * x);
        }
      }
    }
  }

 private:
  static double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

  static void update(Rows rows, FunctionRef<double(double, int64_t, int64_t)> next) {
    for (int64_t r = 0; r < rows.rows; ++r) {
      for (int64_t c = 0; c < rows.cols; ++c) rows[r][c] = static_cast<float>(next(rows[r][c], r, c));
    }
  }

  // One channel's convolution at a new input, which then joins the tail.
  static double slide(ConstRows taps, float* tail, int64_t channel, float input) {
    const int64_t kept = taps.rows - 1;
    const Rows earlier(tail, kept, taps.cols);
    double sum = double{taps[kept][channel]} * input;
    for (int64_t tap = 0; tap < kept; ++tap) {
      sum += double{taps[tap][channel]} * earlier[tap][channel];
      earlier[tap][channel] = tap + 1 < kept ? earlier[tap + 1][channel] : input;
    }
    return sum;
  }

  static void delta_step(const DeltaNet& net, int64_t head, const DeltaInputs& inputs, int64_t row, float* state,
                         float* out) {
    const int64_t keys = net.key_dim, values = net.value_dim;
    const float* q = inputs.qkv[row] + head / (net.value_heads / net.key_heads) * keys;
    const float* k = q + net.key_heads * keys;
    const float* v = inputs.qkv[row] + 2 * keys * net.key_heads + head * values;
    const double q_scale = 1 / std::sqrt((plain_dot(q, q, keys) + kDeltaUnitEpsilon) * static_cast<double>(keys));
    const double k_scale = 1 / std::sqrt(plain_dot(k, k, keys) + kDeltaUnitEpsilon);
    const double step = double{inputs.a[row][head]} + net.dt_bias[head];

    const double decay = std::exp(-std::exp(double{net.a_log[head]}) * softplus(step));
    for (int64_t j = 0; j < values; ++j) {
      double recalled = 0, result = 0;
      for (int64_t i = 0; i < keys; ++i) recalled += decay * state[i * values + j] * k[i] * k_scale;
      const double correction = logistic(inputs.b[row][head]) * (v[j] - recalled);
      for (int64_t i = 0; i < keys; ++i) {
        state[i * values + j] = static_cast<float>(decay * state[i * values + j] + correction * k[i] * k_scale);
        result += q_scale * state[i * values + j] * q[i];
      }
      out[j] = static_cast<float>(result);
    }
  }

  ThreadPool& pool_;
};

}  // namespace

std::unique_ptr<Backend> make_reference_backend(ThreadPool& pool) { return std::make_unique<ReferenceBackend>(pool); }

}  // namespace bitsmith

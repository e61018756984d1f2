#include <cmath>
#include <cstring>
#include <limits>

#include "backend/cpu/product.h"

namespace bitsmith {

namespace {

// The (row, expert) pairs of a batch, sorted by expert.
struct Picks {
  struct Run {
    int expert;
    int64_t first, count;
  };
  std::vector<Run> runs;  // of the experts that were chosen at all, in rising order
  std::vector<int32_t> rows;
  std::vector<float> weights;
  std::vector<int64_t> cursors;

  void sort(const Routing& routing, int64_t experts) {
    cursors.assign(experts, 0);
    for (const int32_t expert : routing.experts) ++cursors[expert];
    runs.clear();
    for (int64_t expert = 0, first = 0; expert < experts; ++expert) {
      const int64_t count = std::exchange(cursors[expert], first);
      if (count > 0) runs.push_back({static_cast<int>(expert), first, count});
      first += count;
    }
    rows.resize(routing.experts.size());
    weights.resize(rows.size());
    for (size_t pick = 0; pick < rows.size(); ++pick) {
      const int64_t place = cursors[routing.experts[pick]]++;
      rows[place] = static_cast<int32_t>(pick / routing.top_k);
      weights[place] = routing.weights[pick];
    }
  }
};

struct ExpertWork {
  Picks picks;
  Operands inputs;
  const Operand *gate_input = nullptr, *up_input = nullptr;
  AlignedBuffer hidden_storage;
  Operand hidden;  // a row for each pick, times its router weight, in the form that `down` takes
};

// Channels first… of one expert's hidden rows.
void compute_hidden(const Cpu& cpu, const Experts& experts, const ExpertWork& work, const Picks::Run& run,
                    int64_t first, int64_t count, Mode mode) {
  thread_local RowBuffer gate, up;
  for (int64_t pick = run.first; pick < run.first + run.count; pick += kMaxBlockRows) {
    const int64_t tokens = std::min(kMaxBlockRows, run.first + run.count - pick);
    const auto project = [&](const MatrixView& weight, std::span<const float> bias, Operand x, RowBuffer& y) {
      x.rows.index = &work.picks.rows[pick];
      multiply_block(cpu, weight, first, count, x, row_set(y.resize(tokens, count + 16)), tokens, false, mode);
      for (int64_t t = 0; t < tokens && !bias.empty(); ++t) {
        cpu.kernels.add(&bias[run.expert * weight.rows + first], count, y[t]);
      }
    };
    project(experts.gate[run.expert], experts.gate_bias, *work.gate_input, gate);
    if (!experts.up.empty()) project(experts.up[run.expert], experts.up_bias, *work.up_input, up);
    for (int64_t t = 0; t < tokens; ++t) {
      cpu.kernels.glu(experts.nonlinearity, gate[t], experts.up.empty() ? nullptr : up[t], work.picks.weights[pick + t],
                      count);
      uint8_t* row = skip_rows(work.hidden.rows, pick + t).base;
      if (work.hidden.layout.group != 0) {
        cpu.kernels.quantize(gate[t], first, count, work.hidden.layout, row);
      } else {
        std::memcpy(row + first * sizeof(float), gate[t], count * sizeof(float));
      }
    }
  }
}

// The top_k largest and their places, in falling order.
void keep_largest(std::span<const float> logits, int top_k, int32_t* experts, float* weights) {
  int kept = 0;
  for (int expert = 0; expert < std::ssize(logits); ++expert) {
    if (kept == top_k && !(logits[expert] > weights[kept - 1])) continue;
    int place = kept < top_k ? kept++ : top_k - 1;
    for (; place > 0 && logits[expert] > weights[place - 1]; --place) {
      experts[place] = experts[place - 1];
      weights[place] = weights[place - 1];
    }
    experts[place] = expert;
    weights[place] = logits[expert];
  }
}

void route_row(std::span<const float> logits, int top_k, bool renormalize, int32_t* experts, float* weights) {
  keep_largest(logits, top_k, experts, weights);
  const float largest = weights[0];
  float total = 0;
  for (const float logit : renormalize ? std::span<const float>(weights, top_k) : logits)
    total += std::exp(logit - largest);
  for (int i = 0; i < top_k; ++i) weights[i] = std::exp(weights[i] - largest) / total;
}

void route_row_by_sigmoid(std::span<const float> logits, int top_k, const SigmoidChoice& choice, int32_t* experts,
                          float* weights) {
  thread_local std::vector<float> scores, sums, ranked;
  thread_local std::vector<int32_t> places;
  const auto sigmoid = [&](size_t expert) { return 1 / (1 + std::exp(-logits[expert])); };
  const size_t size = logits.size() / choice.groups;
  scores.resize(logits.size());
  for (size_t expert = 0; expert < scores.size(); ++expert) scores[expert] = sigmoid(expert) + choice.bias[expert];
  ranked.resize(logits.size());
  places.resize(logits.size());
  int kept = top_k;
  if (choice.top_groups < choice.groups) {
    sums.resize(choice.groups);
    for (int group = 0; group < choice.groups; ++group) {
      keep_largest(std::span(scores).subspan(group * size, size), 2, places.data(), ranked.data());
      sums[group] = ranked[0] + ranked[1];
    }
    keep_largest(sums, choice.groups, places.data(), ranked.data());
    // The groups that lost go to `ranked`, and fill the places that the others leave.
    constexpr float kAbsent = -std::numeric_limits<float>::infinity();
    std::ranges::fill(ranked, kAbsent);
    for (const int32_t group : std::span(places).subspan(choice.top_groups, choice.groups - choice.top_groups)) {
      std::swap_ranges(&scores[group * size], &scores[group * size] + size, &ranked[group * size]);
    }
    kept = std::min(top_k, choice.top_groups * static_cast<int>(size));
    if (kept < top_k) keep_largest(ranked, top_k - kept, experts + kept, weights + kept);
  }
  keep_largest(scores, kept, experts, weights);
  for (int i = 0; i < top_k; ++i) weights[i] = sigmoid(experts[i]);
}

}  // namespace

void cpu_route_by_sigmoid(const Cpu& cpu, ConstRows logits, int top_k, const SigmoidChoice& choice, Routing& routing) {
  routing.top_k = top_k;
  routing.experts.resize(logits.rows * top_k);
  routing.weights.resize(routing.experts.size());
  cpu.pool.for_each_row(logits.rows, 8 * logits.cols, [&](int64_t row) {
    route_row_by_sigmoid(logits.row(row), top_k, choice, &routing.experts[row * top_k], &routing.weights[row * top_k]);
  });
}

void cpu_route(const Cpu& cpu, ConstRows logits, int top_k, bool renormalize, Routing& routing) {
  routing.top_k = top_k;
  routing.experts.resize(logits.rows * top_k);
  routing.weights.resize(routing.experts.size());
  cpu.pool.for_each_row(logits.rows, 4 * logits.cols, [&](int64_t row) {
    route_row(logits.row(row), top_k, renormalize, &routing.experts[row * top_k], &routing.weights[row * top_k]);
  });
}

void cpu_add_experts(const Cpu& cpu, const Experts& experts, const Routing& routing, ConstRows x, Rows y, Mode mode) {
  if (x.rows == 0) return;
  thread_local ExpertWork storage;
  ExpertWork& work = storage;
  work.picks.sort(routing, std::ssize(experts.gate));
  work.inputs.reset(x);
  work.gate_input = &work.inputs.for_weight(cpu, experts.gate[0], mode);
  if (!experts.up.empty()) work.up_input = &work.inputs.for_weight(cpu, experts.up[0], mode);
  const int64_t width = experts.gate[0].rows;
  const Int8Layout& layout = work.hidden.layout = int8_layout(experts.down[0], mode);
  const int64_t stride = layout.group == 0 ? width * int64_t{sizeof(float)} : layout.row_bytes;
  work.hidden.rows = {work.hidden_storage.reserve<uint8_t>(std::ssize(work.picks.rows) * stride), stride};

  const int64_t threads = cpu.cuts_for(mode), runs = std::ssize(work.picks.runs);
  const int64_t channels = round_up(ceil_div(width, ceil_div(4 * threads, runs)), 64),
                parts = ceil_div(width, channels);
  cpu.pool.parallel_for(runs * parts, [&](int64_t task, int) {
    const int64_t first = task % parts * channels;
    compute_hidden(cpu, experts, work, work.picks.runs[task / parts], first, std::min(channels, width - first), mode);
  });

  // A task owns columns of y and adds the experts to them in rising order, so no sum depends on the threads.
  const int64_t columns =
      round_up(ceil_div(y.cols, (mode.phase == Phase::kDecode ? 1 : 2) * threads), layout.group == 0 ? 64 : 32);
  cpu.pool.parallel_for(ceil_div(y.cols, columns), [&](int64_t task, int) {
    const int64_t first = task * columns, count = std::min(columns, y.cols - first);
    RowSet out = row_set(y.slice_cols(first, count));
    for (const Picks::Run& run : work.picks.runs) {
      out.index = &work.picks.rows[run.first];
      multiply_block(cpu, experts.down[run.expert], first, count,
                     {skip_rows(work.hidden.rows, run.first), work.hidden.layout}, out, run.count, true, mode);
      for (int64_t pick = run.first; pick < run.first + run.count && !experts.down_bias.empty(); ++pick) {
        cpu.kernels.add_scaled(&experts.down_bias[run.expert * y.cols + first], work.picks.weights[pick], count,
                               y[work.picks.rows[pick]] + first);
      }
    }
  });
}

}  // namespace bitsmith

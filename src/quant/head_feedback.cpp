#include "quant/head_feedback.h"

#include <algorithm>
#include <cmath>

namespace bitsmith {

namespace {

// Of each row's own weight. From 0.01 to 0.2 the gain on Granite is the same; the most keeps the feedback small.
constexpr float kOwnDamping = 0.2F;
// Of the mean weight, for a row that has none.
constexpr float kLeastWeight = 1e-3F;

RowBuffer damped_metric(ConstRows metric) {
  float mean = 0;
  for (int64_t i = 0; i < metric.rows; ++i) mean += metric[i][i] / static_cast<float>(metric.rows);
  if (!std::isnormal(mean)) return identity_matrix(metric.rows);
  RowBuffer damped(metric);
  for (int64_t i = 0; i < metric.rows; ++i) {
    for (float& value : damped.view().row(i)) value /= mean;
    damped[i][i] += kOwnDamping * damped[i][i] + kLeastWeight;
  }
  return damped;
}

// `rows` are the head's: errors after `place`, and weights up to it.
void aim_row(const HessianFactor& factor, int64_t place, ConstRows rows, std::span<float> target) {
  std::ranges::copy(rows.row(factor.order()[place]), target.begin());
  const float* upper = factor.upper()[place];
  for (int64_t later = place + 1; later < factor.inputs(); ++later) {
    const float share = upper[later] / upper[place], *error = rows[factor.order()[later]];
    for (size_t col = 0; col < target.size(); ++col) target[col] += share * error[col];
  }
}

// One row of every head at a time, since heads do not depend on each other.
void round_heads(Rows band, int64_t first_row, std::span<const HeadFeedback> heads, const ErrorFeedback& feedback,
                 AffineMatrix& out, Backend& backend) {
  const int64_t size = heads.front().size();
  const auto rows_of = [&](int64_t head) { return band.slice_rows(heads[head].first_row() - first_row, size); };
  RowBuffer step(std::ssize(heads), band.cols);
  for (int64_t place = size - 1; place >= 0; --place) {
    backend.pool().parallel_for(step.rows(), [&](int64_t head, int) {
      aim_row(heads[head].factor(), place, rows_of(head), step.view().row(head));
    });
    const AffineMatrix rounded = gptq(step, out.spec.bits, out.scale_type, feedback, backend);
    backend.decode(rounded.view(), 0, step);
    for (int64_t head = 0; head < step.rows(); ++head) {
      const int row = heads[head].factor().order()[place];
      out.set_row(heads[head].first_row() + row, rounded, head);
      const std::span<float> weights = rows_of(head).row(row);
      std::ranges::transform(weights, step.view().row(head), weights.begin(), std::minus());
    }
  }
}

}  // namespace

HeadFeedback::HeadFeedback(int64_t first_row, ConstRows metric, Backend& backend)
    : first_row_(first_row), factor_(damped_metric(metric), static_cast<int>(metric.rows), backend) {}

double head_feedback_gain(std::span<const HeadFeedback> heads, int64_t rows) {
  double saved = 0;
  for (const HeadFeedback& head : heads) {
    const ConstRows upper = head.factor().upper();
    double pivots = 0, trace = 0;
    for (int64_t i = 0; i < upper.rows; ++i) {
      pivots += std::pow(upper[i][i], 2);
      for (const double value : upper.row(i)) trace += value * value;
    }
    saved += (1 - pivots / trace) * static_cast<double>(head.size());
  }
  return 1 - saved / static_cast<double>(rows);
}

void gptq_by_head(Rows band, int64_t first_row, std::span<const HeadFeedback> heads, const ErrorFeedback& feedback,
                  AffineMatrix& out, Backend& backend) {
  const int64_t end_row = first_row + band.rows;
  while (!heads.empty() && heads.front().first_row() < first_row) heads = heads.subspan(1);
  while (!heads.empty() && heads.back().first_row() + heads.back().size() > end_row) {
    heads = heads.first(heads.size() - 1);
  }
  int64_t next = first_row;
  const auto round_alone_up_to = [&](int64_t end) {
    if (end == next) return;
    out.set_rows(next,
                 gptq(band.slice_rows(next - first_row, end - next), out.spec.bits, out.scale_type, feedback, backend));
  };
  for (const HeadFeedback& head : heads) {
    round_alone_up_to(head.first_row());
    next = head.first_row() + head.size();
  }
  round_alone_up_to(end_row);
  if (!heads.empty()) round_heads(band, first_row, heads, feedback, out, backend);
}

}  // namespace bitsmith

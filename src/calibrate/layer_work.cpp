#include "calibrate/layer_work.h"

#include <algorithm>

#include "base/interrupt.h"
#include "calibrate/piece_sizes.h"
#include "quant/error_sums.h"
#include "quant/feedback.h"

namespace bitsmith {

namespace {

constexpr int64_t kTaskRows = 64;

void copy_into(const AffineMatrix& part, int64_t first_row, AffineMatrix& whole) {
  const auto copy = [&](const std::vector<uint8_t>& from, std::vector<uint8_t>& to) {
    std::ranges::copy(from, to.begin() + first_row * (std::ssize(to) / whole.rows));
  };
  copy(part.codes, whole.codes);
  copy(part.scales, whole.scales);
  copy(part.biases, whole.biases);
}

void quantize_uncalibrated(ConstRows weights, Method method, int64_t first_row, AffineMatrix& out, Backend& backend) {
  backend.pool().parallel_for(ceil_div(weights.rows, kTaskRows), [&](int64_t task, int) {
    const int64_t first = task * kTaskRows;
    const ConstRows rows = weights.slice_rows(first, std::min(kTaskRows, weights.rows - first));
    copy_into(quantize_matrix(rows, out.spec, out.scale_type, method).matrix, first_row + first, out);
  });
}

ErrorSums error_against(const MatrixView& source, const MatrixView& quantized, Backend& backend) {
  std::vector<ErrorSums> parts(ceil_div(source.rows, kTaskRows));
  backend.pool().parallel_for(std::ssize(parts), [&](int64_t task, int) {
    const int64_t first = task * kTaskRows, count = std::min(kTaskRows, source.rows - first);
    RowBuffer exact(count, source.cols), rounded(count, source.cols);
    backend.decode(source, first, exact);
    backend.decode(quantized, first, rounded);
    parts[task] = compare_rows(exact, rounded);
  });
  ErrorSums total;
  for (const ErrorSums& part : parts) total += part;
  return total;
}

bool adds_to_hidden(Role role) {
  return role == Role::kAttentionOut || role == Role::kDeltaOut || role == Role::kMlpDown ||
         role == Role::kExpertDown || role == Role::kSharedDown;
}

RowBuffer mapped_rows(const MatrixView& matrix, int64_t first, int64_t count, ConstRows input_map, Backend& backend) {
  RowBuffer rows(count, matrix.cols);
  backend.decode(matrix, first, rows);
  if (input_map.rows == 0) return rows;
  RowBuffer mapped(count, matrix.cols);
  backend.gemm(rows, input_map, mapped, {});
  return mapped;
}

}  // namespace

InputModel::InputModel(const Hessian& hessian, const Hessian* prior, double extra_damping) {
  if (!hessian.informative()) return;
  estimate_ = hessian.estimate(prior != nullptr && prior->informative() ? prior : nullptr);
  const auto extra = static_cast<float>(extra_damping * hessian.mean_energy());
  for (int64_t i = 0; i < estimate_.rows(); ++i) estimate_[i][i] += extra;
}

const HessianFactor& InputModel::factor(int group, Backend& backend) {
  return factors_.try_emplace(group, estimate_, group, backend).first->second;
}

Quantized quantize_to(const MatrixJob& job, InputModel& inputs, Backend& backend) {
  const MatrixView& source = job.source;
  const AffineSpec spec = job.target.spec.value_or(AffineSpec{});
  const bool feedback = job.target.calibrated() && inputs.informative();
  Quantized out{AffineMatrix(source.rows, source.cols, spec, job.dtype), {}};
  const auto quantize_band = [&](ConstRows band, int64_t first_row) {
    check_interrupt();
    if (!feedback) return quantize_uncalibrated(band, job.target.method, first_row, out.matrix, backend);
    const HessianFactor& factor = inputs.factor(spec.group, backend);
    copy_into(job.steering != nullptr ? feed_back_steered(band, spec.bits, job.dtype, factor, *job.steering, backend)
                                      : feed_back(band, spec.bits, job.dtype, factor, backend),
              first_row, out.matrix);
  };
  if (feedback && job.wanted.rows > 0) {
    quantize_band(job.wanted, 0);
  } else {
    for (int64_t first = 0; first < source.rows; first += kBandRows) {
      const int64_t count = std::min(kBandRows, source.rows - first);
      quantize_band(mapped_rows(source, first, count, feedback ? job.input_map : ConstRows(), backend), first);
    }
  }
  out.sums = error_against(source, out.matrix.view(), backend);
  release_mapped(source);
  return out;
}

LayerWork::LayerWork(const Weights& source_weights, const LayerSettings& layer_settings, Streams& layer_streams,
                     Backend& layer_backend)
    : source(source_weights),
      settings(layer_settings),
      streams(layer_streams),
      backend(layer_backend),
      student(source_weights) {
  for (size_t index = 0; index < kRoleCount; ++index) {
    if (settings.targets[index].spec)
      result.roles[index].matrices.resize(source.stack(static_cast<Role>(index)).size());
  }
}

RowBuffer LayerWork::load(const MatrixView& matrix, ConstRows input_map) const {
  return mapped_rows(matrix, 0, matrix.rows, input_map, backend);
}

MatrixView LayerWork::quantize(Role role, int64_t index, InputModel& inputs, ConstRows input_map, ConstRows wanted) {
  const MatrixView& matrix = source.stack(role)[index];
  if (!target(role).spec) return student.stack(role)[index];
  if (target(role).calibrated() && !inputs.informative()) ++fallbacks_;
  Quantized& out = result_of(role).matrices[index];
  const bool steered = steering && adds_to_hidden(role);
  out = quantize_to({matrix, target(role), settings.dtype, input_map, wanted, steered ? &*steering : nullptr}, inputs,
                    backend);
  return settings.independent ? matrix : out.matrix.view();
}

void LayerWork::adopt(Role role) {
  if (settings.independent || !target(role).spec) return;
  std::vector<MatrixView> views;
  for (const Quantized& quantized : result_of(role).matrices) views.push_back(quantized.matrix.view());
  student.replace(role, std::move(views));
}

void LayerWork::change_unquantized(Role role, ConstRows values) {
  std::vector<float>& floats = result_of(role).floats;
  floats.resize(values.rows * values.cols);
  const Rows rounded(floats.data(), values.rows, values.cols);
  round_rows(values, settings.dtype, rounded);
  student.replace(role, {dense_view(rounded)});
}

LayerResult LayerWork::finish() {
  result.fallbacks = fallbacks_;
  return std::move(result);
}

}  // namespace bitsmith

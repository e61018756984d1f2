#include "calibrate/layer_work.h"

#include <algorithm>
#include <cmath>

#include "base/interrupt.h"
#include "calibrate/piece_sizes.h"
#include "quant/channel_scales.h"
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

ErrorSums error_against(const MatrixView& source, const MatrixView& quantized, Folding folding, Backend& backend) {
  std::vector<float> column_undo(source.cols, 1);
  for (size_t j = 0; j < folding.column_factors.size(); ++j) column_undo[j] = 1 / folding.column_factors[j];
  std::vector<ErrorSums> parts(ceil_div(source.rows, kTaskRows));
  backend.pool().parallel_for(std::ssize(parts), [&](int64_t task, int) {
    RowBuffer exact(1, source.cols), rounded(1, source.cols);
    for (int64_t row = task * kTaskRows; row < std::min(source.rows, (task + 1) * kTaskRows); ++row) {
      backend.decode(source, row, exact);
      backend.decode(quantized, row, rounded);
      const float row_undo = folding.row_divisors.empty() ? 1 : folding.row_divisors[row];
      ErrorSums sums;
      for (int64_t j = 0; j < source.cols; ++j) {
        const double miss = exact[0][j] - rounded[0][j] * column_undo[j] * row_undo;
        sums += {miss * miss, double{exact[0][j]} * exact[0][j]};
      }
      parts[task] += sums;
    }
  });
  ErrorSums total;
  for (const ErrorSums& part : parts) total += part;
  return total;
}

bool adds_to_hidden(Role role) {
  return role == Role::kAttentionOut || role == Role::kDeltaOut || role == Role::kMlpDown ||
         role == Role::kExpertDown || role == Role::kSharedDown;
}

void round_to(DType type, std::span<float> values) {
  std::vector<uint8_t> bytes(values.size() * dtype_bytes(type));
  encode_floats(type, values, bytes.data());
  decode_floats(type, bytes.data(), values);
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
  if (job.wanted.rows > 0) {
    quantize_band(job.wanted, 0);
  } else {
    RowBuffer band;
    for (int64_t first = 0; first < source.rows; first += kBandRows) {
      backend.decode(source, first, band.resize(std::min(kBandRows, source.rows - first), source.cols));
      rescale(band, job.folding.column_factors, {});
      quantize_band(band, first);
    }
  }
  out.sums = error_against(source, out.matrix.view(), job.folding, backend);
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

RowBuffer LayerWork::load(const MatrixView& matrix, Folding folding) const {
  RowBuffer values;
  backend.decode(matrix, 0, values.resize(matrix.rows, matrix.cols));
  rescale(values, folding.column_factors, folding.row_divisors);
  return values;
}

MatrixView LayerWork::quantize(Role role, int64_t index, InputModel& inputs, Folding folding, ConstRows wanted) {
  const MatrixView& matrix = source.stack(role)[index];
  if (!target(role).spec) return student.stack(role)[index];
  if (target(role).calibrated() && !inputs.informative()) ++fallbacks_;
  Quantized& out = result_of(role).matrices[index];
  const bool steered = steering && adds_to_hidden(role);
  out = quantize_to({matrix, target(role), settings.dtype, folding, wanted, steered ? &*steering : nullptr}, inputs,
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
  floats.assign(values[0], values[values.rows]);
  round_to(settings.dtype, floats);
  student.replace(role, {dense_view({floats.data(), values.rows, values.cols})});
}

std::vector<double> LayerWork::column_energy(std::span<const Role> readers) const {
  // Every row would say no more than this many of each matrix do.
  constexpr int64_t kSampledRows = 2048;
  std::vector<double> energy(source.config().hidden);
  for (const Role role : readers) {
    if (!target(role).spec) continue;
    std::vector<double> own(energy.size());
    RowBuffer row(1, source.config().hidden);
    const std::span<const MatrixView> stack = source.stack(role);
    const int64_t rows = std::ssize(stack) * stack[0].rows;
    const int64_t step = ceil_div(rows, kSampledRows) | 1;
    for (int64_t index = 0; index < rows; index += step) {
      backend.decode(stack[index / stack[0].rows], index % stack[0].rows, row);
      add_column_energy(row, own);
    }
    // An error costs a quarter as much for each further bit, so the coarsest readers decide.
    const double share = std::ldexp(static_cast<double>(step), -2 * target(role).spec->bits);
    for (size_t j = 0; j < energy.size(); ++j) energy[j] += share * own[j];
  }
  return energy;
}

std::vector<float> LayerWork::fold_into_norm(Role norm, std::span<const Role> readers, Hessian& hessian) {
  const auto calibrated = std::ranges::find_if(readers, [&](Role role) { return target(role).calibrated(); });
  const auto allows = [&](Role role) {
    return target(role).calibrated() || (!target(role).spec && source.stack(role).size() == 1);
  };
  if (settings.independent || calibrated == readers.end() || !std::ranges::all_of(readers, allows) ||
      !hessian.informative() || hessian.effective_tokens() < static_cast<double>(hessian.inputs())) {
    return {};
  }
  const HessianFactor factor(hessian.estimate(), target(*calibrated).spec->group, backend);
  std::vector<float> scales = channel_scales(factor.rounding_costs(), column_energy(readers));

  // The gain is rounded first, and the readers make up for that too.
  const std::span<const float> old_gain = source.values(norm);
  std::vector<float>& gain = result_of(norm).floats;
  for (size_t j = 0; j < scales.size(); ++j) gain.push_back(old_gain[j] / scales[j]);
  round_to(settings.dtype, gain);
  for (size_t j = 0; j < scales.size(); ++j) {
    if (!std::isnormal(gain[j])) gain[j] = old_gain[j];
    scales[j] = gain[j] == old_gain[j] ? 1 : old_gain[j] / gain[j];
  }
  student.replace_values(norm, gain);
  hessian.divide_inputs(scales);

  for (const Role role : readers) {
    if (!target(role).spec) change_unquantized(role, load(student.matrix(role), {scales, {}}));
  }
  return scales;
}

LayerResult LayerWork::finish() {
  result.fallbacks = fallbacks_;
  return std::move(result);
}

}  // namespace bitsmith

#include "calibrate/layer_work.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/interrupt.h"
#include "calibrate/piece_sizes.h"
#include "calibrate/rounded_branch.h"
#include "quant/error_sums.h"
#include "quant/exact_grid.h"

namespace bitsmith {

namespace {

constexpr int64_t kTaskRows = 64;

void quantize_uncalibrated(ConstRows weights, Method method, int64_t first_row, AffineMatrix& out, Backend& backend) {
  backend.pool().parallel_for(ceil_div(weights.rows, kTaskRows), [&](int64_t task, int) {
    const int64_t first = task * kTaskRows;
    const ConstRows rows = weights.slice_rows(first, std::min(kTaskRows, weights.rows - first));
    out.set_rows(first_row + first, quantize_matrix(rows, out.spec, out.scale_type, method).matrix);
  });
}

// Where each rank's rows start, and then their end. No head is cut.
std::vector<int64_t> rows_of_ranks(const MatrixJob& job, int ranks) {
  std::vector<int64_t> starts;
  for (int rank = 0; rank <= ranks; ++rank) {
    int64_t& row = starts.emplace_back(job.source.rows * rank / ranks);
    for (const HeadFeedback& head : job.heads) {
      if (row > head.first_row() && row < head.first_row() + head.size()) row = head.first_row();
    }
  }
  return starts;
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

}  // namespace

DampedHessian::DampedHessian(const Hessian& hessian, const Hessian* prior, Backend& backend, double extra_damping) {
  if (!hessian.informative()) return;
  estimate_ = hessian.estimate(kCalibrationShrinkage, prior, backend.pool());
  const auto extra = static_cast<float>(extra_damping * hessian.mean_energy());
  for (int64_t i = 0; i < estimate_.rows(); ++i) estimate_[i][i] += extra;
}

void DampedHessian::add_directions(ConstRows rows, double energy, Backend& backend) {
  const double own_energy = compare_rows(rows, rows).energy / static_cast<double>(rows.cols);
  const auto weight = static_cast<float>(energy / own_energy);
  if (!std::isnormal(weight)) return;
  backend.gemm(rows, rows, estimate_, {.transpose_a = true, .alpha = weight, .accumulate = true, .lower_only = true});
}

const HessianFactor& DampedHessian::factor(int group, Backend& backend) {
  return factors_.try_emplace(group, estimate_, group, backend).first->second;
}

const ErrorFeedback& DampedHessian::feedback(int group, Backend& backend) {
  if (!feedbacks_.contains(group)) feedbacks_.try_emplace(group, factor(group, backend), backend);
  factors_.erase(group);
  return feedbacks_.at(group);
}

Quantized quantize_to(const MatrixJob& job, DampedHessian& hessian, Backend& backend) {
  const MatrixView& source = job.source;
  const AffineSpec spec = job.target.spec.value_or(AffineSpec{});
  const bool calibrated =
      job.target.calibrated() && hessian.informative() && !stays_on_grid({&source, 1}, spec, backend);
  Quantized out{AffineMatrix(source.rows, source.cols, spec, job.dtype), {}};
  const std::vector<int64_t> starts = rows_of_ranks(job, backend.team().size());
  const auto quantize_share = [&](int64_t rank) {
    RowBuffer band;
    for (int64_t first = starts[rank], end = 0; first < starts[rank + 1]; first = end) {
      check_interrupt();
      end = std::min(round_up(first + 1, kBandRows), starts[rank + 1]);
      if (calibrated && job.wanted.rows > 0) {
        out.matrix.set_rows(first, gptq(job.wanted.slice_rows(first, end - first), spec.bits, job.dtype,
                                        hessian.feedback(spec.group, backend), backend));
        continue;
      }
      backend.decode(source, first, band.resize(end - first, source.cols));
      if (calibrated) {
        gptq_by_head(band, first, job.heads, hessian.feedback(spec.group, backend), out.matrix, backend);
      } else {
        quantize_uncalibrated(band, job.target.method, first, out.matrix, backend);
      }
    }
  };
  backend.team().share(backend.team().size(), quantize_share, [&](int64_t rank, Parcel& parcel) {
    out.matrix.carry_rows(starts[rank], starts[rank + 1] - starts[rank], parcel);
  });
  out.sums = error_against(source, out.matrix.view(), backend);
  release_mapped(source);
  return out;
}

RowBuffer sample_rows(std::span<const MatrixView> matrices, int64_t count, Backend& backend) {
  const int64_t rows = matrices.front().rows, all_rows = std::ssize(matrices) * rows;
  RowBuffer sample(std::min(all_rows, count), matrices.front().cols);
  const int64_t stride = all_rows / sample.rows();
  for (int64_t r = 0; r < sample.rows(); ++r) {
    // The offset keeps the sample from meeting the same row of every head or expert.
    const int64_t row = r * all_rows / sample.rows() + r * 7919 % stride;
    backend.decode(matrices[row / rows], row % rows, sample.view().slice_rows(r, 1));
  }
  return sample;
}

bool stays_on_grid(std::span<const MatrixView> matrices, AffineSpec spec, Backend& backend) {
  // One row turns ordinary weights down.
  return std::ranges::all_of(std::array{1, 64},
                             [&](int count) { return lies_on_grid(sample_rows(matrices, count, backend), spec); });
}

LayerWork::LayerWork(const Weights& source_weights, const LayerSettings& layer_settings, Streams& layer_streams,
                     Backend& layer_backend)
    : source(source_weights),
      settings(layer_settings),
      streams(layer_streams),
      backend(layer_backend),
      student(source_weights) {
  result.tensors.resize(settings.targets.size());
  for (const TensorInfo& tensor : source.layer().tensors) {
    if (target(tensor.slot).spec) result.tensors[tensor.slot].resize(tensor.count);
  }
}

bool LayerWork::calibrates_any(std::span<const Slot> slots) const {
  return std::ranges::any_of(slots, [&](Slot slot) { return target(slot).calibrated(); });
}

MatrixView LayerWork::quantize(Slot slot, int64_t index, DampedHessian& hessian, ConstRows wanted,
                               std::span<const HeadFeedback> heads) {
  const MatrixView& matrix = source.stack(slot)[index];
  if (!target(slot).spec) return student.stack(slot)[index];
  if (target(slot).calibrated() && !hessian.informative()) ++fallbacks_;
  Quantized& out = result.tensors[slot][index];
  out = quantize_to({matrix, target(slot), settings.dtype, wanted, heads}, hessian, backend);
  return out.matrix.view();
}

void LayerWork::quantize_plainly(Slot slot) {
  DampedHessian none;
  if (target(slot).spec)
    result.tensors[slot][0] = quantize_to({source.matrix(slot), target(slot), settings.dtype}, none, backend);
}

void LayerWork::share_experts(std::span<const Slot> slots, std::vector<int64_t> experts,
                              FunctionRef<void(std::span<const int64_t>)> fit) {
  Team& team = backend.team();
  // On unlike processors the tokens of long sequences may be routed differently, and that changes the order.
  team.broadcast([&](Parcel& parcel) { parcel.list(experts); });
  std::vector<int64_t> own;
  for (size_t i = team.rank(); i < experts.size(); i += team.size()) own.push_back(experts[i]);
  const int64_t earlier = fallbacks_.exchange(0);
  team.apart([&] { fit(own); });
  const std::vector<int64_t> fallbacks = team.gather(fallbacks_.load());
  fallbacks_ = std::accumulate(fallbacks.begin(), fallbacks.end(), earlier);
  team.exchange(std::ssize(experts), [&](int64_t i, Parcel& parcel) {
    for (const Slot slot : slots) {
      if (target(slot).spec) result.tensors[slot][experts[i]].carry(parcel);
    }
  });
}

void LayerWork::adopt(Slot slot) {
  if (!target(slot).spec) return;
  student.replace(slot, views_of(result.tensors[slot]));
}

LayerResult LayerWork::finish() {
  result.fallbacks = fallbacks_;
  return std::move(result);
}

}  // namespace bitsmith

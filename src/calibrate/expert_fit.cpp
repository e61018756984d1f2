#include "calibrate/expert_fit.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "calibrate/block_fit.h"

namespace bitsmith {

namespace {

using ExpertList = std::span<const int64_t>;

// On a device, the experts' input rows are sent once, and the Hessians of a group of experts come from one product.
class DeviceHessians {
 public:
  DeviceHessians(LayerWork& work, const ExpertSamples& samples, int64_t inputs)
      : work_(work), samples_(samples), inputs_(inputs) {
    if (!work.calibrates_any(samples.branch.block->input_projections())) return;
    x_ = work.backend.keep_rows(work.streams.student.rows(), inputs);
    if (!x_) return;
    int64_t written = 0;
    InletRows(work, samples.branch.inlet, samples.rows())
        .observe(unweighted_tokens(work.streams.student),
                 [&](ConstRows x, auto) { x_->write(std::exchange(written, written + x.rows), x); });
  }

  // The first of these experts whose rows and Hessians fit together. Without a device, all.
  ExpertList next_group(ExpertList experts) const {
    if (!x_) return experts;
    size_t count = 0;
    for (int64_t bytes = 0; count < experts.size(); ++count) {
      bytes += inputs_ * std::max(samples_.routed[experts[count]].size(), 4 * inputs_) * int64_t{sizeof(float)};
      if (count > 0 && bytes > work_.backend.device_budget().piece_bytes) break;
    }
    return experts.first(count);
  }

  // Without a device, none.
  std::vector<Hessian> compute(ExpertList group) const {
    if (!x_) return {};
    std::vector<WeightedRows> choices;
    for (const int64_t expert : group)
      choices.push_back({samples_.routed[expert].rows, samples_.routed[expert].weights});
    return Hessian::of_choices(*x_, inputs_, choices);
  }

 private:
  LayerWork& work_;
  const ExpertSamples& samples_;
  int64_t inputs_;
  std::unique_ptr<DeviceRows> x_;
};

void fit_own_experts(LayerWork& work, const ExpertSamples& samples, const Hessian& all_tokens, ExpertList left) {
  const BufferReuse buffers(all_tokens.inputs() * all_tokens.inputs() * sizeof(float));
  const DeviceHessians device(work, samples, all_tokens.inputs());
  ExpertList group = device.next_group(left);
  for (std::vector<Hessian> hessians = device.compute(group); !group.empty();) {
    left = left.subspan(group.size());
    const ExpertList next = device.next_group(left);
    std::vector<Hessian> next_hessians;
    // The device works on the next group while the threads round this one.
    const int64_t ahead = next.empty() ? 0 : 1;
    const auto run_task = [&](int64_t task, int) {
      if (task < ahead) {
        next_hessians = device.compute(next);
        return;
      }
      const int64_t i = task - ahead;
      fit_block(work, {samples.branch, samples.routed[group[i]], group[i], &all_tokens, nullptr, samples.rows(),
                       hessians.empty() ? nullptr : &hessians[i]});
    };
    if (work.settings.experts_in_parallel) {
      work.backend.pool().parallel_for(ahead + std::ssize(group), run_task);
    } else {
      for (int64_t task = 0; task < ahead + std::ssize(group); ++task) run_task(task, 0);
    }
    group = next;
    hessians = std::move(next_hessians);
  }
}

}  // namespace

void fit_routed_experts(LayerWork& work, const ExpertSamples& samples, const Hessian& all_tokens) {
  std::vector<int64_t> experts(samples.routed.size());
  std::iota(experts.begin(), experts.end(), 0);
  // The longest first, so that the threads end together.
  std::ranges::stable_sort(experts, std::greater(), [&](int64_t expert) { return samples.routed[expert].size(); });
  std::vector<Slot> slots = samples.branch.block->input_projections();
  slots.push_back(samples.branch.block->output_projection());
  work.share_experts(slots, std::move(experts),
                     [&](ExpertList own) { fit_own_experts(work, samples, all_tokens, own); });
}

}  // namespace bitsmith

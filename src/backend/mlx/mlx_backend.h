#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "backend/cpu/cpu_backend.h"
#include "backend/mlx/device_weights.h"

namespace bitsmith {

// Which calls go to the device. They go by shapes alone, so that a result does not depend on timing or threads.
struct DeviceRules {
  // In multiply-adds. Below these, the call or the copying would take longer than the CPU's kernels.
  double least_work = 1 << 27, least_work_per_byte = 40;
  int64_t least_prompt_rows = 256;  // outside Mode::bulk
  bool allows_tf32 = true;          // where a call allows bf16 or int8
};

// For tests and checks: every product that the device can do.
inline constexpr DeviceRules kAllOnDevice{0, 0, 1};

// The CPU's back end, with the large products and attention of many rows done by MLX. There activations are never
// rounded to integers, and a row's last bits may depend on its batch. Decoding stays on the CPU.
class MlxBackend : public CpuBackend {
 public:
  // `open` is called once, when the device is first needed. If it throws an Error, all is done on the CPU.
  MlxBackend(ThreadPool& pool, DeviceRules rules, std::function<MlxDevice()> open);

  std::string_view name() const override;
  std::string description() const override;
  std::string why_no_gpu() const override;
  // TF32 has as few bits as float16.
  bool has_bf16_products() const override { return opened() != nullptr || CpuBackend::has_bf16_products(); }
  int cuts_for_gemm() const override { return opened() != nullptr ? kCutsForBlas : CpuBackend::cuts_for_gemm(); }

  const DeviceInfo* device() const override { return opened() != nullptr ? &device_->info() : nullptr; }
  DeviceBudget device_budget() const override { return opened() != nullptr ? device_->budget() : DeviceBudget(); }
  void set_device_budget(DeviceBudget budget) override;
  DeviceHold hold(std::span<const MatrixView> weights) override { return weights_.hold(weights); }
  std::unique_ptr<DeviceRows> keep_rows(int64_t rows, int64_t cols) override;

  using CpuBackend::matmul;
  void matmul(ConstRows x, std::span<const Product> products, Mode mode) override;
  void gemm(ConstRows a, ConstRows b, Rows c, const GemmOptions& options) override;
  void add_experts(const Experts& experts, const Routing& routing, ConstRows x, Rows y, Mode mode) override;
  void attention(const AttentionShape& shape, std::span<const AttentionSlice> slices, ConstRows q, ConstRows k,
                 ConstRows v, Rows out, Mode mode) override;

 private:
  // With `announce`, a call that opens it says so, since no one has asked about it.
  const MlxDevice* opened(bool announce = false) const;
  // Null for a call that stays on the CPU.
  const MlxDevice* device_for(int64_t multiply_adds, int64_t copied_bytes) const;
  bool is_long(int64_t rows, Mode mode) const;
  bool is_exact(Activations activations) const;
  // The bytes that a call must send for these weights, unless they are sent once for many calls.
  int64_t upload_bytes(std::span<const MatrixView> stack) const;

  DeviceRules rules_;
  std::function<MlxDevice()> open_;
  mutable std::once_flag open_once_;
  mutable std::optional<MlxDevice> device_;
  mutable std::string name_, why_no_gpu_;
  WeightStore weights_;
};

}  // namespace bitsmith

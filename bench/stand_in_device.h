#pragma once

#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/mlx/plugin_api.h"
#include "base/system.h"

// A plug-in that computes with our own kernels, and counts. MLX's CPU device would take days at real shapes. For one
// thread.
namespace bitsmith {

struct plugin::Array {
  Array(Type value_type, std::vector<int64_t> sizes)
      : type(kTypes[static_cast<int>(value_type)]), shape(std::move(sizes)) {
    storage.reserve<uint8_t>(bytes());
  }

  int64_t bytes() const {
    return std::accumulate(shape.begin(), shape.end(), int64_t{dtype_bytes(type)}, std::multiplies());
  }
  Rows rows() const { return {storage.as<float>(), shape[0], bytes() / 4 / shape[0]}; }
  std::span<const uint32_t> indices() const { return {storage.as<uint32_t>(), static_cast<size_t>(bytes() / 4)}; }
  std::span<const float> floats() const { return {storage.as<float>(), static_cast<size_t>(bytes() / 4)}; }
  Dense part(int64_t index) const {
    return {type, {storage.as<uint8_t>() + index * bytes() / shape[0], static_cast<size_t>(bytes() / shape[0])}};
  }

  static constexpr DType kTypes[] = {DType::kF32, DType::kF16, DType::kBf16, DType::kFp8, DType::kU32};
  DType type;
  std::vector<int64_t> shape;
  AlignedBuffer storage;
  mutable bool fetched = false;
};

namespace stand_in {

using plugin::Array;
using plugin::Target;

struct Counts {
  double calls = 0, bytes_sent = 0, bytes_fetched = 0, seconds = 0;
  double exact_work = 0, rounded_work = 0;  // multiply-adds, with both halves of a symmetric result
  double hessian_work = 0;                  // the part of those in Api::hessians
};
inline Counts counts;

inline Backend& cpu() {
  static ThreadPool pool(1);
  static CpuBackend backend(active_isa(), pool);
  return backend;
}

inline Array* computed(const Target* target, int64_t rows, int64_t cols, const Array* sum,
                       FunctionRef<int64_t(Rows)> compute) {
  const double start = thread_cpu_seconds();
  auto* result = new Array(plugin::Type::kF32, {rows, cols});
  sum != nullptr ? copy_rows(sum->rows(), result->rows()) : fill_rows(result->rows(), 0);
  (target->exact ? counts.exact_work : counts.rounded_work) += static_cast<double>(compute(result->rows()));
  counts.calls += 1;
  counts.seconds += thread_cpu_seconds() - start;
  return result;
}

inline std::vector<MatrixView> matrices(const plugin::Weights& weights) {
  std::vector<MatrixView> all;
  for (int64_t i = 0; weights.values != nullptr && i < weights.values->shape[0]; ++i) {
    const Dense values = weights.values->part(i);
    MatrixView& matrix = all.emplace_back(MatrixView{weights.values->shape[1], weights.values->shape[2], values});
    if (weights.biases != nullptr) {
      matrix.cols = matrix.cols * 32 / weights.bits;
      matrix.data =
          Affine{{weights.bits, weights.group}, values.values, weights.scales->part(i), weights.biases->part(i)};
    } else if (weights.scales != nullptr) {
      matrix.data = Fp8Block{1, weights.group, 0, values.values, weights.scales->part(i)};
    }
  }
  return all;
}

inline Mode quickest(const Target* target, const plugin::Weights& weights) {
  return {target->exact ? Activations::kInt16 : weights.biases != nullptr ? Activations::kInt8 : Activations::kBf16};
}

inline Array* product(const Target* target, const Array* a, bool transpose_a, const Array* b, bool transpose_b,
                      const Array* sum) {
  return computed(target, a->shape[transpose_a], b->shape[!transpose_b], sum, [&](Rows c) {
    cpu().gemm(a->rows(), b->rows(), c,
               {transpose_a, transpose_b, 1, true, a == b && !target->exact,
                target->exact ? Activations::kInt16 : Activations::kInt8});
    return c.rows * c.cols * a->shape[!transpose_a];
  });
}

inline Array* project(const Target* target, const Array* x, const plugin::Weights* weights) {
  return computed(target, x->shape[0], weights->values->shape[1], nullptr, [&](Rows y) {
    cpu().matmul(matrices(*weights).front(), x->rows(), y, quickest(target, *weights));
    return y.rows * y.cols * x->shape[1];
  });
}

// Without biases, which the flagship lacks.
inline Array* experts(const Target* target, const plugin::ExpertCall* call, const Array* sum) {
  return computed(target, call->x->shape[0], call->down.values->shape[1], sum, [&](Rows y) {
    const std::vector<MatrixView> gate = matrices(call->gate), up = matrices(call->up), down = matrices(call->down);
    Routing routing{static_cast<int>(call->places->shape[1])};
    for (const uint32_t place : call->places->indices()) {
      const bool absent = place == call->rows->shape[0];
      routing.experts.push_back(absent ? 0 : static_cast<int32_t>(call->experts->indices()[place]));
      routing.weights.push_back(absent ? 0 : call->shares->floats()[place]);
    }
    cpu().add_experts({gate, up, down, call->nonlinearity}, routing, call->x->rows(), y, quickest(target, call->gate));
    return call->rows->shape[0] * gate[0].rows * gate[0].cols * (up.empty() ? 2 : 3);
  });
}

// Of whole sequences, without sinks.
inline Array* attend(const Target* target, const plugin::AttentionCall* call) {
  const auto size = [](const Array* array, int axis) { return static_cast<int>(array->shape[axis]); };
  const AttentionShape shape{size(call->q, 1), size(call->k, 1), size(call->q, 2),
                             call->scale,      call->window,     size(call->v, 2)};
  return computed(target, call->q->shape[0], shape.heads * shape.value_size(), nullptr, [&](Rows out) {
    std::vector<KvCache> caches(call->count);
    std::vector<AttentionSlice> slices;
    int64_t pairs = 0;
    for (KvCache& cache : caches) {
      const int64_t length = call->sequences[slices.size()].length;
      slices.push_back({&cache, 0, length});
      pairs += length * length;
    }
    cpu().attention(shape, slices, call->q->rows(), call->k->rows(), call->v->rows(), out, {});
    return pairs * shape.heads * (shape.head_dim + shape.value_size());
  });
}

inline Array* hessians(const Target* target, const Array* x, const Array* rows, const Array* factors,
                       const Array* segments) {
  const int64_t width = x->shape[1], work = rows->shape[0] * width * width;
  counts.hessian_work += static_cast<double>(work);
  return computed(target, segments->shape[0] * width, width, nullptr, [&](Rows sums) {
    RowBuffer chosen;
    for (int64_t i = 0; i < segments->shape[0]; ++i) {
      const int64_t first = segments->indices()[2 * i];
      const Rows weighted = chosen.resize(segments->indices()[2 * i + 1] - first, width);
      for (int64_t r = 0; r < weighted.rows; ++r) {
        decode_floats(x->type, x->part(rows->indices()[first + r]).values.data(), weighted.row(r));
        cpu().scale(weighted.slice_rows(r, 1), factors->floats()[first + r]);
      }
      cpu().gemm(weighted, weighted, sums.slice_rows(i * width, width),
                 {.transpose_a = true, .lower_only = true, .rounding = Activations::kInt8});
    }
    return work;
  });
}

// A card of 12 GB.
inline constexpr plugin::Api kApi{
    .open =
        [](bool, plugin::DeviceFacts* facts) {
          *facts = {"cuda", "a stand-in", 12'000'000'000};
          return true;
        },
    .allocate =
        [](const Target*, plugin::Type type, const int32_t* shape, int32_t dimensions, void** data) {
          auto* array = new Array(type, {shape, shape + dimensions});
          counts.bytes_sent += static_cast<double>(array->bytes());
          *data = array->storage.as<void>();
          return array;
        },
    .read = [](const Array* array) -> const void* {
      if (!std::exchange(array->fetched, true)) counts.bytes_fetched += static_cast<double>(array->bytes());
      return array->storage.as<void>();
    },
    .release = [](Array* array) { delete array; },
    .product = product,
    .project = project,
    .experts = experts,
    .attend = attend,
    .hessians = hessians};

}  // namespace stand_in

}  // namespace bitsmith

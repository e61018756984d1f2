#include "backend/cpu/product.h"

#include "backend/constants.h"
#include "base/error.h"
#include "format/float_modes.h"

namespace bitsmith {

namespace {

// With fewer, copying the operands for a BLAS costs more than it saves.
constexpr int64_t kLeastBlasRows = 16;

// A multiple of the kernels' tiles.
int64_t token_step(Mode mode) {
  return mode.activations == Activations::kBf16 || mode.activations == Activations::kInt16 ? 32 : 12;
}

struct MatmulTask {
  const Product* product;
  const Operand* x;
  int64_t first, count, first_token, tokens;
};

// Long streams first and short ones last, so that the threads read far ahead and still finish together.
int64_t next_decode_rows(int64_t bytes_left, int64_t row_bytes, int threads) {
  constexpr int64_t kLeastBytes = 48'000;
  return round_up(ceil_div(std::max(kLeastBytes, bytes_left * 2 / (3 * threads)), row_bytes), 16);
}

auto prompt_kernel(const Cpu& cpu, Mode mode) {
  // kInt8 is about affine weights, and leaves others in float.
  if (mode.activations == Activations::kInt8) return cpu.kernels.float_prompt;
  const Activations rounding = cpu.rounding_for(mode.activations);
  if (rounding == Activations::kBf16) return cpu.kernels.bf16_prompt;
  return rounding == Activations::kInt16 ? cpu.integers.int16_prompt : cpu.kernels.float_prompt;
}

}  // namespace

Activations Cpu::rounding_for(Activations wanted) const {
  const bool takes_bf16 =
      kernels.bf16_gemm != nullptr && (wanted == Activations::kBf16 || wanted == Activations::kInt8);
  // A BLAS stands for a matrix unit that we cannot reach otherwise.
  if (wanted == Activations::kFloat || (blas != nullptr && !takes_bf16)) return Activations::kFloat;
  if (wanted == Activations::kInt8 && integers.int8.bits != 0 && !has_matrix_unit) return Activations::kInt8;
  if (takes_bf16) return Activations::kBf16;
  return integers.int16.bits != 0 ? Activations::kInt16 : Activations::kFloat;
}

void* product_scratch(int64_t cols) {
  thread_local AlignedBuffer scratch;
  return scratch.reserve<uint8_t>(kProductScratchBytes + 4 * cols * int64_t{sizeof(float)});
}

int64_t even_part(int64_t total, int64_t most, int64_t step) {
  return std::min(most, round_up(ceil_div(total, ceil_div(total, most)), step));
}

KernelWeight flatten(const MatrixView& matrix) {
  KernelWeight weight{.rows = matrix.rows, .cols = matrix.cols};
  const auto set_scales = [&](const Dense& scales, int group) {
    weight.group = group;
    weight.scale_type = scales.type;
    weight.scales = scales.values.data();
    weight.scale_row_bytes = ceil_div(matrix.cols, group) * dtype_bytes(scales.type);
    weight.scale_bytes = std::ssize(scales.values);
  };
  if (const auto* dense = std::get_if<Dense>(&matrix.data)) {
    weight.type = dense->type;
    weight.values = dense->values.data();
    weight.row_bytes = matrix.cols * dtype_bytes(dense->type);
  } else if (const auto* fp8 = std::get_if<Fp8Block>(&matrix.data)) {
    weight.type = DType::kFp8;
    weight.values = fp8->codes.data();
    weight.row_bytes = matrix.cols;
    weight.block_rows = fp8->block_rows;
    weight.first_row = fp8->first_row;
    set_scales(fp8->scales, fp8->block_cols);
  } else if (const auto* floats = std::get_if<SmallFloats>(&matrix.data)) {
    weight.type = DType::kU32;
    weight.values = floats->codes.data();
    weight.bits = kE2m1Codes;
    weight.row_bytes = floats->row_step * matrix.cols / 2;
    weight.biases = floats->scales.data();
    set_scales({DType::kU8, floats->scales}, kMxfp4->group);
    weight.scale_row_bytes *= floats->row_step;
  } else {
    const auto& affine = std::get<Affine>(matrix.data);
    weight.type = DType::kU32;
    weight.values = affine.codes.data();
    weight.bits = affine.spec.bits;
    weight.row_bytes = matrix.cols * weight.bits / 8;
    weight.biases = affine.biases.values.data();
    set_scales(affine.scales, affine.spec.group);
  }
  return weight;
}

Int8Layout int8_layout(const MatrixView& weight, Mode mode) {
  const auto* affine = std::get_if<Affine>(&weight.data);
  if (mode.activations != Activations::kInt8 || (affine == nullptr && !weight.is_mxfp4())) return {};
  const int group = affine != nullptr ? std::min(affine->spec.group, kLargestInt8Group) : kMxfp4->group;
  const int64_t codes = round_up(weight.cols, 64), floats = round_up(weight.cols / group * int64_t{sizeof(float)}, 64);
  const int64_t flags = round_up(weight.cols / group, 64);
  return {.cols = weight.cols,
          .group = group,
          .order = code_order(affine != nullptr ? affine->spec.bits : kE2m1Codes),
          .scales_offset = codes,
          .sums_offset = codes + floats,
          .headroom_offset = codes + 2 * floats,
          // An odd number of lines spreads a tile's rows over the cache sets.
          .row_bytes = (codes + 2 * floats + flags) | 64};
}

RowSet row_set(ConstRows rows) {
  return {reinterpret_cast<uint8_t*>(const_cast<float*>(rows.data)), rows.stride * int64_t{sizeof(float)}};
}

RowSet skip_rows(const RowSet& rows, int64_t first) {
  if (rows.index != nullptr) return {rows.base, rows.stride, rows.index + first};
  return {rows.base + first * rows.stride, rows.stride};
}

void Operands::reset(ConstRows x) {
  x_ = x;
  std::ranges::fill(forms_, Operand{});
  forms_[0].rows = row_set(x);
}

const Operand& Operands::for_weight(const Cpu& cpu, const MatrixView& weight, Mode mode) {
  BITSMITH_CHECK(weight.cols == x_.cols);
  const Int8Layout layout = int8_layout(weight, mode);
  const int index = layout.group / 32 + 2 * static_cast<int>(layout.order);
  Operand& form = forms_[index];
  if (form.layout.group == layout.group) return form;
  form = {{storage_[index].reserve<uint8_t>(x_.rows * layout.row_bytes), layout.row_bytes}, layout};
  cpu.pool.for_each_row(x_.rows, x_.cols, [&](int64_t row) {
    cpu.kernels.quantize(x_[row], 0, x_.cols, form.layout, form.rows.base + row * form.rows.stride);
  });
  return form;
}

void multiply_block(const Cpu& cpu, const MatrixView& weight, int64_t first, int64_t count, const Operand& x,
                    const RowSet& y, int64_t tokens, bool accumulate, Mode mode) {
  if (weight.is_foreign()) {
    // A band at a time, since a layer of experts as floats would take gigabytes.
    constexpr int64_t kBandRows = 128;
    thread_local RowBuffer band;
    for (int64_t done = 0; done < count; done += kBandRows) {
      decode_rows(weight, first + done, band.resize(std::min(kBandRows, count - done), weight.cols));
      const RowSet columns{y.base + done * sizeof(float), y.stride, y.index};
      multiply_block(cpu, dense_view(band), 0, band.rows(), x, columns, tokens, accumulate, mode);
    }
    return;
  }
  const KernelWeight flat = flatten(weight);
  const CpuKernels& kernels = cpu.kernels;
  const bool int8 = x.layout.group != 0;

  const auto kernel = mode.phase == Phase::kDecode ? (int8 ? kernels.int8_decode : kernels.float_decode)
                                                   : (int8 ? kernels.int8_prompt : prompt_kernel(cpu, mode));
  const int64_t part = even_part(tokens, kMaxBlockRows, token_step(mode));
  for (int64_t t = 0; t < tokens; t += part) {
    const ProductBlock block{&flat,
                             first,
                             count,
                             skip_rows(x.rows, t),
                             skip_rows(y, t),
                             std::min(part, tokens - t),
                             accumulate,
                             x.layout,
                             product_scratch(flat.cols)};
    if (cpu.uses_blas(mode) && block.tokens >= kLeastBlasRows) {
      blas_product(cpu.blas, kernels, block);
    } else {
      kernel(block);
    }
  }
}

void cpu_matmul(const Cpu& cpu, ConstRows x, std::span<const Product> products, Mode mode) {
  if (x.rows == 0) return;
  thread_local Operands operands;
  thread_local std::vector<MatmulTask> task_storage;
  std::vector<MatmulTask>& tasks = task_storage;
  operands.reset(x);
  tasks.clear();
  int64_t bytes_left = 0, all_rows = 0;
  for (const Product& product : products) {
    BITSMITH_CHECK(product.y.rows == x.rows && product.y.cols == product.weight->rows);
    bytes_left += product.weight->bytes();
    all_rows += product.weight->rows;
  }
  const bool decode = mode.phase == Phase::kDecode;
  const int64_t tokens = decode ? x.rows : even_part(x.rows, kMaxBlockRows, token_step(mode));
  const int64_t wanted_tasks = 4 * cpu.cuts_for(mode);
  const int64_t prompt_rows = std::clamp<int64_t>(all_rows * ceil_div(x.rows, tokens) / wanted_tasks / 64, 1, 8) * 64;
  for (int64_t t = 0; t < x.rows; t += tokens) {
    for (const Product& product : products) {
      const MatrixView& weight = *product.weight;
      const Operand& operand = operands.for_weight(cpu, weight, mode);
      const int64_t row_bytes = weight.rows == 0 ? 0 : weight.bytes() / weight.rows;
      for (int64_t first = 0, count = 0; first < weight.rows; first += count) {
        count = std::min(weight.rows - first,
                         decode ? next_decode_rows(bytes_left, row_bytes, cpu.pool.width()) : prompt_rows);
        bytes_left -= count * row_bytes;
        tasks.push_back({&product, &operand, first, count, t, std::min(tokens, x.rows - t)});
      }
    }
  }
  cpu.pool.parallel_for(std::ssize(tasks), [&](int64_t index, int) {
    const MatmulTask& task = tasks[index];
    const Rows y = task.product->y.slice_rows(task.first_token, task.tokens).slice_cols(task.first, task.count);
    multiply_block(cpu, *task.product->weight, task.first, task.count,
                   {skip_rows(task.x->rows, task.first_token), task.x->layout}, row_set(y), task.tokens, false, mode);
  });
}

void cpu_matmul_by_head(const Cpu& cpu, std::span<const MatrixView> weights, ConstRows x, Rows y, Mode mode) {
  if (x.rows == 0) return;
  thread_local Operands operands;
  operands.reset(x);
  const Operand& all = operands.for_weight(cpu, weights[0], mode);
  const int64_t heads = std::ssize(weights);
  cpu.pool.parallel_for(heads, [&](int64_t head, int) {
    Operand in = all;
    in.rows = skip_rows(all.rows, head);
    in.rows.stride *= heads;
    const Rows out(y[head], y.rows / heads, y.cols, y.stride * heads);
    multiply_block(cpu, weights[head], 0, y.cols, in, row_set(out), out.rows, false, mode);
  });
}

}  // namespace bitsmith

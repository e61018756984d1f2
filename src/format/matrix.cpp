#include "format/matrix.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "base/scalar.h"
#include "format/affine.h"
#include "format/float_modes.h"
#include "format/gguf_types.h"
#include "format/packed_ints.h"

namespace bitsmith {

namespace {

Dense slice_dense(const Dense& dense, int64_t first, int64_t count) {
  const int64_t size = dtype_bytes(dense.type);
  return {dense.type, dense.values.subspan(first * size, count * size)};
}

float dense_at(const Dense& dense, int64_t index) {
  float value = 0;
  decode_floats(dense.type, dense.values.data() + index * dtype_bytes(dense.type), {&value, 1});
  return value;
}

void decode_fp8_row(const Fp8Block& fp8, int64_t row, std::span<float> out) {
  const int64_t cols = std::ssize(out);
  const int64_t blocks = ceil_div(cols, fp8.block_cols);
  for (int64_t block = 0; block < blocks; ++block) {
    const float scale = dense_at(fp8.scales, (fp8.first_row + row) / fp8.block_rows * blocks + block);
    const int64_t end = std::min(cols, (block + 1) * fp8.block_cols);
    for (int64_t c = block * fp8.block_cols; c < end; ++c) out[c] = fp8_to_float(fp8.codes[row * cols + c]) * scale;
  }
}

void decode_affine_row(const Affine& affine, int64_t row, std::span<float> out) {
  const auto [bits, group] = affine.spec;
  const int64_t groups = std::ssize(out) / group;
  uint8_t codes[128];
  for (int64_t g = 0; g < groups; ++g) {
    const int64_t index = row * groups + g;
    unpack_codes(&affine.codes[index * group * bits / 8], bits, std::span(codes).first(group));
    const float scale = dense_at(affine.scales, index), bias = dense_at(affine.biases, index);
    for (int i = 0; i < group; ++i) out[g * group + i] = scale * static_cast<float>(codes[i]) + bias;
  }
}

SmallFloats slice_small_floats(SmallFloats floats, int64_t first_row, int64_t rows, int64_t cols) {
  if (rows == 0) return {floats.mode};
  const int64_t first = first_row * floats.row_step * cols, count = ((rows - 1) * floats.row_step + 1) * cols;
  floats.codes = floats.codes.subspan(first * floats.mode->bits / 8, count * floats.mode->bits / 8);
  floats.scales = floats.scales.subspan(first / floats.mode->group, count / floats.mode->group);
  return floats;
}

GgufBlocks slice_gguf_rows(GgufBlocks blocks, int64_t first, int64_t count) {
  const int64_t row_bytes = blocks.type->bytes(blocks.stored_cols);
  if (blocks.row_order.empty()) {
    blocks.data = blocks.data.subspan(first * row_bytes, count * row_bytes);
  } else {
    blocks.row_order = blocks.row_order.subspan(first, count);
  }
  return blocks;
}

void decode_gguf_row(const GgufBlocks& blocks, int64_t row, std::span<float> out) {
  const int64_t place = blocks.row_order.empty() ? row : blocks.row_order[row];
  const uint8_t* stored = &blocks.data[place * blocks.type->bytes(blocks.stored_cols)];
  if (blocks.column_order.empty()) return blocks.type->decode(stored, out);
  std::vector<float> values(blocks.stored_cols);
  blocks.type->decode(stored, values);
  std::ranges::transform(blocks.column_order, out.begin(), [&](int32_t column) { return values[column]; });
}

MatrixView stored_form(const Transposed& transposed, int64_t rows) {
  return std::visit([&](const auto& data) { return MatrixView{rows, transposed.stored_cols, data}; },
                    transposed.stored);
}

void decode_transposed(const Transposed& transposed, int64_t first_row, Rows out) {
  if (out.rows == 0) return;
  const int64_t first = transposed.first + first_row * transposed.step;
  std::vector<float> values(transposed.stored_cols);
  const auto* dense = std::get_if<Dense>(&transposed.stored);
  for (int64_t c = 0; c < out.cols; ++c) {
    if (dense != nullptr) {
      const int64_t count = (out.rows - 1) * transposed.step + 1;
      decode_floats(dense->type, slice_dense(*dense, c * transposed.stored_cols + first, count).values.data(),
                    std::span(values).subspan(first, count));
    } else {
      decode_rows(stored_form(transposed, out.cols), c, {values.data(), 1, transposed.stored_cols});
    }
    for (int64_t r = 0; r < out.rows; ++r) out[r][c] = values[first + r * transposed.step];
  }
}

void for_each_range(const MatrixView& matrix, void (*action)(Bytes)) {
  if (const auto* dense = std::get_if<Dense>(&matrix.data)) {
    action(dense->values);
  } else if (const auto* fp8 = std::get_if<Fp8Block>(&matrix.data)) {
    for (const Bytes part : {fp8->codes, fp8->scales.values}) action(part);
  } else if (const auto* floats = std::get_if<SmallFloats>(&matrix.data)) {
    for (const Bytes part : {floats->codes, floats->scales}) action(part);
  } else if (const auto* blocks = std::get_if<GgufBlocks>(&matrix.data)) {
    action(blocks->data);
  } else if (const auto* packed = std::get_if<PackedInts>(&matrix.data)) {
    // A row's words may lie all over the tables, so these go with the last row.
    if (packed->first_row + matrix.rows < packed->stored_rows) return;
    for (const Bytes part : {packed->codes.words, packed->zeros.words, packed->scales.values, packed->group_of_column})
      action(part);
  } else if (const auto* transposed = std::get_if<Transposed>(&matrix.data)) {
    for_each_range(stored_form(*transposed, matrix.cols), action);
  } else {
    const auto& affine = std::get<Affine>(matrix.data);
    for (const Bytes part : {affine.codes, affine.scales.values, affine.biases.values}) action(part);
  }
}

}  // namespace

MatrixView MatrixView::slice_rows(int64_t first, int64_t count) const {
  BITSMITH_CHECK(first >= 0 && count >= 0 && first + count <= rows);
  if (const auto* dense = std::get_if<Dense>(&data)) {
    return {count, cols, slice_dense(*dense, first * cols, count * cols)};
  }
  if (const auto* fp8 = std::get_if<Fp8Block>(&data)) {
    const int64_t blocks = ceil_div(cols, fp8->block_cols), start = fp8->first_row + first;
    const auto offset = static_cast<int>(start % fp8->block_rows);
    const Dense scales =
        slice_dense(fp8->scales, start / fp8->block_rows * blocks, ceil_div(offset + count, fp8->block_rows) * blocks);
    return {count, cols,
            Fp8Block{fp8->block_rows, fp8->block_cols, offset, fp8->codes.subspan(first * cols, count * cols), scales}};
  }
  if (const auto* floats = std::get_if<SmallFloats>(&data)) {
    return {count, cols, slice_small_floats(*floats, first, count, cols)};
  }
  if (const auto* other = std::get_if<Transposed>(&data)) {
    return {count, cols,
            Transposed{other->stored, other->stored_cols, other->first + first * other->step, other->step}};
  }
  if (const auto* blocks = std::get_if<GgufBlocks>(&data)) return {count, cols, slice_gguf_rows(*blocks, first, count)};
  if (const auto* packed = std::get_if<PackedInts>(&data)) {
    PackedInts slice = *packed;
    slice.first_row += static_cast<int32_t>(first);
    return {count, cols, slice};
  }
  const auto& affine = std::get<Affine>(data);
  const int64_t row_bytes = cols * affine.spec.bits / 8, groups = cols / affine.spec.group;
  return {count, cols,
          Affine{affine.spec, affine.codes.subspan(first * row_bytes, count * row_bytes),
                 slice_dense(affine.scales, first * groups, count * groups),
                 slice_dense(affine.biases, first * groups, count * groups)}};
}

int64_t MatrixView::bytes() const {
  if (const auto* dense = std::get_if<Dense>(&data)) return std::ssize(dense->values);
  if (const auto* fp8 = std::get_if<Fp8Block>(&data)) return std::ssize(fp8->codes) + std::ssize(fp8->scales.values);
  if (const auto* floats = std::get_if<SmallFloats>(&data))
    return rows * (cols * floats->mode->bits / 8 + cols / floats->mode->group);
  if (const auto* other = std::get_if<Transposed>(&data))
    return stored_form(*other, cols).bytes() * rows / other->stored_cols;
  if (const auto* blocks = std::get_if<GgufBlocks>(&data)) return rows * blocks->type->bytes(cols);
  if (const auto* packed = std::get_if<PackedInts>(&data)) {
    return (std::ssize(packed->codes.words) + std::ssize(packed->zeros.words) + std::ssize(packed->scales.values)) *
           rows / packed->stored_rows;
  }
  const auto& affine = std::get<Affine>(data);
  return std::ssize(affine.codes) + std::ssize(affine.scales.values) + std::ssize(affine.biases.values);
}

MatrixView MatrixView::transposed(int64_t first, int64_t step) const {
  Transposed result{{}, cols, first, step};
  if (const auto* dense = std::get_if<Dense>(&data)) {
    result.stored = *dense;
  } else if (const auto* fp8 = std::get_if<Fp8Block>(&data)) {
    result.stored = *fp8;
  } else if (const auto* packed = std::get_if<PackedInts>(&data)) {
    result.stored = *packed;
  } else {
    result.stored = std::get<Affine>(data);
  }
  return {cols / step, rows, result};
}

bool MatrixView::is_mxfp4() const {
  const auto* floats = std::get_if<SmallFloats>(&data);
  return floats != nullptr && floats->mode == kMxfp4 && floats->multiplier == 1;
}

bool MatrixView::is_foreign() const {
  return std::holds_alternative<SmallFloats>(data)
             ? !is_mxfp4()
             : std::holds_alternative<GgufBlocks>(data) || std::holds_alternative<PackedInts>(data) ||
                   std::holds_alternative<Transposed>(data);
}

MatrixView dense_view(ConstRows values) {
  BITSMITH_CHECK(values.stride == values.cols);
  const Bytes bytes(reinterpret_cast<const uint8_t*>(values.data), values.rows * values.cols * sizeof(float));
  return {values.rows, values.cols, Dense{DType::kF32, bytes}};
}

void release_mapped(const MatrixView& matrix) { for_each_range(matrix, release_mapped); }
void prefault_mapped(const MatrixView& matrix) { for_each_range(matrix, prefault_mapped); }

void decode_rows(const MatrixView& matrix, int64_t first_row, Rows out) {
  BITSMITH_CHECK(out.cols == matrix.cols && first_row + out.rows <= matrix.rows);
  if (const auto* other = std::get_if<Transposed>(&matrix.data)) return decode_transposed(*other, first_row, out);
  if (const auto* packed = std::get_if<PackedInts>(&matrix.data)) return decode_packed_ints(*packed, first_row, out);
  for (int64_t r = 0; r < out.rows; ++r) {
    const int64_t row = first_row + r;
    if (const auto* dense = std::get_if<Dense>(&matrix.data)) {
      decode_floats(dense->type, slice_dense(*dense, row * out.cols, out.cols).values.data(), out.row(r));
    } else if (const auto* fp8 = std::get_if<Fp8Block>(&matrix.data)) {
      decode_fp8_row(*fp8, row, out.row(r));
    } else if (const auto* floats = std::get_if<SmallFloats>(&matrix.data)) {
      const SmallFloats one = slice_small_floats(*floats, row, 1, out.cols);
      one.mode->decode(one.codes.data(), one.scales.data(), one.multiplier, out.row(r));
    } else if (const auto* blocks = std::get_if<GgufBlocks>(&matrix.data)) {
      decode_gguf_row(*blocks, row, out.row(r));
    } else {
      decode_affine_row(std::get<Affine>(matrix.data), row, out.row(r));
    }
  }
}

}  // namespace bitsmith

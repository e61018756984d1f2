#include "format/packed_ints.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/scalar.h"

namespace bitsmith {

namespace {

// Neighbouring outputs share cache lines, or words, in all but one of the layouts.
constexpr int64_t kPackedBandRows = 16;

uint32_t word_at(const PackedTable& table, int64_t stream, int64_t word) {
  return load_unaligned<uint32_t>(table.words.data() + 4 * (stream * table.stream_stride + word * table.word_stride));
}

int64_t bit_of(const PackedTable& table, int bits, int64_t index) {
  return bits * (table.awq_order ? index / 8 * 8 + index % 8 / 2 + index % 2 * 4 : index);
}

// `added` goes to each word first.
uint8_t number_at(const PackedTable& table, int bits, int64_t output, int64_t other, uint32_t added = 0) {
  const int64_t stream = table.along_outputs ? other : output;
  const int64_t bit = bit_of(table, bits, table.along_outputs ? output : other);
  uint64_t both = word_at(table, stream, bit / 32) + added;
  if (bit % 32 + bits > 32) both |= uint64_t{word_at(table, stream, bit / 32 + 1)} << 32;
  return static_cast<uint8_t>((both >> bit % 32) & ((1U << bits) - 1));
}

int zero_at(const PackedInts& matrix, int64_t row, int64_t group) {
  const int bits = matrix.bits;
  const uint32_t top = (1U << bits) - 1;
  if (!matrix.plain_zeros.empty())
    return (1 << (bits - 1)) + load_unaligned<int8_t>(&matrix.plain_zeros[row * matrix.scale_row_stride + group]);
  if (matrix.zeros.words.empty()) return 1 << (bits - 1);
  if (!matrix.zeros_less_one) return number_at(matrix.zeros, bits, row, group);
  // GPTQModel takes the ones off whole words where it can, so a zero of 0 has borrowed from its neighbour.
  if (32 % bits == 0) return number_at(matrix.zeros, bits, row, group, UINT32_MAX / top);
  return static_cast<int>((number_at(matrix.zeros, bits, row, group) + 1U) & top);
}

// The codes of `rows` outputs from `first` on, one a byte. `words` is scratch.
void unpack_band(const PackedInts& matrix, int64_t first, int64_t rows, int64_t cols, std::vector<uint32_t>& words,
                 uint8_t* codes) {
  const PackedTable table = matrix.codes;
  const int bits = matrix.bits;
  const int64_t per_row = table.along_outputs ? cols : ceil_div(cols * bits, 32);
  words.resize(rows * per_row + 1);
  int64_t starts[kPackedBandRows];
  for (int64_t r = 0; r < rows; ++r) {
    starts[r] = table.along_outputs ? bit_of(table, bits, first + r) / 32 * table.word_stride
                                    : (first + r) * table.stream_stride;
  }
  const int64_t step = table.along_outputs ? table.stream_stride : table.word_stride;
  uint32_t* const gathered = words.data();
  for (int64_t i = 0; i < per_row; ++i) {
    for (int64_t r = 0; r < rows; ++r)
      gathered[r * per_row + i] = load_unaligned<uint32_t>(table.words.data() + 4 * (starts[r] + i * step));
  }
  const unsigned top = (1U << bits) - 1, flip = matrix.signed_codes ? 1U << (bits - 1) : 0;
  for (int64_t r = 0; r < rows; ++r, codes += cols) {
    const uint32_t* row = gathered + r * per_row;
    const auto* bytes = reinterpret_cast<const uint8_t*>(row);
    if (table.along_outputs) {
      const auto shift = static_cast<unsigned>(bit_of(table, bits, first + r) % 32);
      for (int64_t c = 0; c < cols; ++c) codes[c] = static_cast<uint8_t>((row[c] >> shift) & top);
    } else if (bits == 4 && cols % 2 == 0) {
      for (int64_t pair = 0; pair < cols / 2; ++pair) {
        codes[2 * pair] = bytes[pair] & 15;
        codes[2 * pair + 1] = bytes[pair] >> 4;
      }
    } else {
      for (int64_t c = 0; c < cols; ++c) {
        codes[c] =
            static_cast<uint8_t>(((load_unaligned<uint16_t>(bytes + c * bits / 8) >> (c * bits % 8)) & top) ^ flip);
      }
    }
  }
}

// Empty if each column is in the group of its place.
std::vector<int32_t> reordered_groups(const PackedInts& matrix, int64_t cols) {
  if (matrix.group_of_column.empty()) return {};
  std::vector<int32_t> groups(cols);
  const int64_t count = ceil_div(cols, matrix.group);
  bool moved = false;
  for (int32_t c = 0, usual = 0, end = matrix.group; c < cols; ++c) {
    if (c == end) std::tie(usual, end) = std::pair(usual + 1, end + matrix.group);
    const auto stored = load_unaligned<int32_t>(matrix.group_of_column.data() + int64_t{4} * c);
    if (stored < -1 || stored >= count) {
      fail(ErrorKind::kInput, "a g_idx tensor names group {} of {}; fetch the model again", stored, count);
    }
    // compressed-tensors leaves −1 where it has not reordered.
    groups[c] = stored < 0 ? usual : stored;
    moved = moved || groups[c] != usual;
  }
  if (!moved) groups.clear();
  return groups;
}

}  // namespace

void decode_packed_ints(const PackedInts& matrix, int64_t first_row, Rows out) {
  const int64_t cols = out.cols, groups = ceil_div(cols, matrix.group);
  const std::vector<int32_t> group_of = reordered_groups(matrix, cols);
  std::vector<uint32_t> words;
  std::vector<uint8_t> band(std::min(kPackedBandRows, out.rows) * cols);
  std::vector<float> scales(groups), zeros(groups);
  for (int64_t r = 0; r < out.rows; ++r) {
    const int64_t row = matrix.first_row + first_row + r;
    if (r % kPackedBandRows == 0)
      unpack_band(matrix, row, std::min(kPackedBandRows, out.rows - r), cols, words, band.data());
    for (int64_t g = 0; g < groups; ++g) {
      const int64_t place = row * matrix.scale_row_stride + g * matrix.scale_group_stride;
      decode_floats(matrix.scales.type, &matrix.scales.values[place * dtype_bytes(matrix.scales.type)],
                    {&scales[g], 1});
      zeros[g] = static_cast<float>(zero_at(matrix, row, g));
    }
    const uint8_t* codes = &band[r % kPackedBandRows * cols];
    float* values = out[r];
    for (int64_t g = 0; group_of.empty() && g < groups; ++g) {
      const float scale = scales[g], zero = zeros[g];
      const int64_t end = std::min(cols, (g + 1) * matrix.group);
      for (int64_t c = g * matrix.group; c < end; ++c) values[c] = scale * (static_cast<float>(codes[c]) - zero);
    }
    for (size_t c = 0; c < group_of.size(); ++c)
      values[c] = scales[group_of[c]] * (static_cast<float>(codes[c]) - zeros[group_of[c]]);
  }
}

}  // namespace bitsmith

#include "quant/group_tile.h"

namespace bitsmith {

void store_tile(const GroupTile& tile, const int* slots, int64_t first_row, int64_t rows, int64_t group,
                AffineMatrix& out) {
  const int size = out.spec.group;
  const int bits = out.spec.bits;
  const int64_t groups_in_row = out.cols / size;
  const int64_t scale_bytes = dtype_bytes(out.scale_type);
  for (int64_t lane = 0; lane < rows; ++lane) {
    uint8_t codes[kMaxGroup];
    for (int j = 0; j < size; ++j) codes[j] = static_cast<uint8_t>(tile.codes[slots != nullptr ? slots[j] : j][lane]);
    const int64_t index = (first_row + lane) * groups_in_row + group;
    pack_codes({codes, static_cast<size_t>(size)}, bits, &out.codes[index * size * bits / 8]);
    encode_floats(out.scale_type, {&tile.scales[lane], 1}, &out.scales[index * scale_bytes]);
    encode_floats(out.scale_type, {&tile.biases[lane], 1}, &out.biases[index * scale_bytes]);
  }
}

}  // namespace bitsmith

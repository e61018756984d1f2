#include "quant/group_tile.h"

#include <cstring>

namespace bitsmith {

void store_tile(const GroupTile& tile, const int* slots, int64_t first_row, int64_t rows, int64_t group,
                AffineMatrix& out) {
  const int size = out.spec.group;
  const int bits = out.spec.bits;
  // Packing all lanes at once is several times as fast as pack_codes row by row.
  uint32_t words[kMaxGroup / 4 + 1][kTileRows];
  const int word_count = size * bits / 32;
  std::memset(words, 0, sizeof(words[0]) * (word_count + 1));
  for (int j = 0; j < size; ++j) {
    const float* codes = tile.codes[slots != nullptr ? slots[j] : j];
    const int word = j * bits / 32, shift = j * bits % 32;
    for (int lane = 0; lane < kTileRows; ++lane) {
      words[word][lane] |= static_cast<uint32_t>(static_cast<int32_t>(codes[lane])) << shift;
    }
    if (shift + bits <= 32) continue;
    for (int lane = 0; lane < kTileRows; ++lane) {
      words[word + 1][lane] = static_cast<uint32_t>(static_cast<int32_t>(codes[lane])) >> (32 - shift);
    }
  }

  const int64_t scale_bytes = dtype_bytes(out.scale_type);
  uint8_t scales[sizeof(tile.scales)], biases[sizeof(tile.biases)];
  encode_floats(out.scale_type, tile.scales, scales);
  encode_floats(out.scale_type, tile.biases, biases);
  const int64_t groups_in_row = out.cols / size;
  for (int64_t lane = 0; lane < rows; ++lane) {
    const int64_t index = (first_row + lane) * groups_in_row + group;
    uint8_t* packed = &out.codes[index * word_count * 4];
    for (int64_t word = 0; word < word_count; ++word) std::memcpy(packed + 4 * word, &words[word][lane], 4);
    for (int64_t half = 0; half < scale_bytes; half += 2) {
      std::memcpy(&out.scales[index * scale_bytes + half], scales + lane * scale_bytes + half, 2);
      std::memcpy(&out.biases[index * scale_bytes + half], biases + lane * scale_bytes + half, 2);
    }
  }
}

}  // namespace bitsmith

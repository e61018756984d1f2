#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/team.h"
#include "format/matrix.h"

namespace bitsmith {

inline constexpr int kAffineBits[] = {2, 3, 4, 5, 6, 8};
inline constexpr int kAffineGroups[] = {32, 64, 128};

// One code a byte on the open side. The count is a multiple of 8.
void pack_codes(std::span<const uint8_t> codes, int bits, uint8_t* packed);
void unpack_codes(const uint8_t* packed, int bits, std::span<uint8_t> codes);

// Owns a quantized matrix, in the bytes that a file holds.
struct AffineMatrix {
  int64_t rows = 0, cols = 0;
  AffineSpec spec;
  DType scale_type = DType::kBf16;
  std::vector<uint8_t> codes, scales, biases;

  AffineMatrix() = default;
  // All zero.
  AffineMatrix(int64_t row_count, int64_t col_count, AffineSpec affine_spec, DType type);
  MatrixView view() const;
  // `part` has the same form and width.
  void set_rows(int64_t first_row, const AffineMatrix& part);
  void set_row(int64_t row, const AffineMatrix& from, int64_t from_row);
  // From one rank to the others: all of it with its form, or some rows of one that all have.
  void carry(Parcel& parcel);
  void carry_rows(int64_t first, int64_t count, Parcel& parcel);
};

}  // namespace bitsmith

#include "format/affine.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace bitsmith {

// Eight codes fill exactly `bits` bytes.
void pack_codes(std::span<const uint8_t> codes, int bits, uint8_t* packed) {
  for (size_t first = 0; first < codes.size(); first += 8, packed += bits) {
    uint64_t word = 0;
    for (int i = 0; i < 8; ++i) word |= uint64_t{codes[first + i]} << (i * bits);
    std::memcpy(packed, &word, bits);
  }
}

void unpack_codes(const uint8_t* packed, int bits, std::span<uint8_t> codes) {
  for (size_t first = 0; first < codes.size(); first += 8, packed += bits) {
    uint64_t word = 0;
    std::memcpy(&word, packed, bits);
    for (int i = 0; i < 8; ++i) codes[first + i] = static_cast<uint8_t>((word >> (i * bits)) & ((1U << bits) - 1));
  }
}

AffineMatrix::AffineMatrix(int64_t row_count, int64_t col_count, AffineSpec affine_spec, DType type)
    : rows(row_count),
      cols(col_count),
      spec(affine_spec),
      scale_type(type),
      codes(rows * cols * spec.bits / 8),
      scales(rows * cols / spec.group * dtype_bytes(type)),
      biases(scales.size()) {
  BITSMITH_CHECK(cols % spec.group == 0);
}

namespace {

void copy_affine_rows(const AffineMatrix& from, int64_t from_row, int64_t count, AffineMatrix& to, int64_t to_row) {
  for (const auto part : {&AffineMatrix::codes, &AffineMatrix::scales, &AffineMatrix::biases}) {
    const int64_t bytes = std::ssize(to.*part) / to.rows;
    std::copy_n((from.*part).begin() + from_row * bytes, count * bytes, (to.*part).begin() + to_row * bytes);
  }
}

}  // namespace

void AffineMatrix::set_row(int64_t row, const AffineMatrix& from, int64_t from_row) {
  copy_affine_rows(from, from_row, 1, *this, row);
}

void AffineMatrix::set_rows(int64_t first_row, const AffineMatrix& part) {
  copy_affine_rows(part, 0, part.rows, *this, first_row);
}

void AffineMatrix::carry(Parcel& parcel) {
  parcel.value(rows);
  parcel.value(cols);
  parcel.value(spec);
  parcel.value(scale_type);
  for (std::vector<uint8_t>* part : {&codes, &scales, &biases}) parcel.list(*part);
}

void AffineMatrix::carry_rows(int64_t first, int64_t count, Parcel& parcel) {
  for (std::vector<uint8_t>* part : {&codes, &scales, &biases}) {
    const int64_t bytes = std::ssize(*part) / rows;
    parcel.bytes(part->data() + first * bytes, count * bytes);
  }
}

MatrixView AffineMatrix::view() const {
  return {rows, cols, Affine{spec, codes, {scale_type, scales}, {scale_type, biases}}};
}

}  // namespace bitsmith

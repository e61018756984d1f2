#include "store/checksum.h"

#include <vector>

#include "base/interrupt.h"
#include "base/sha256.h"
#include "base/types.h"

namespace bitsmith {

namespace {

constexpr int64_t kHashedPieceBytes = 1 << 18;

std::string read_piece(const File& file, int64_t offset, int64_t end) {
  check_interrupt();
  std::string piece(std::min(kHashedPieceBytes, end - offset), '\0');
  file.read_at(offset, piece.data(), std::ssize(piece));
  return piece;
}

}  // namespace

std::string checksum(const File& file, int64_t offset, int64_t bytes, ThreadPool& pool) {
  std::vector<size_t> hashes(ceil_div(bytes, kHashedPieceBytes));
  pool.parallel_for(std::ssize(hashes), [&](int64_t piece, int) {
    hashes[piece] = std::hash<std::string>()(read_piece(file, offset + piece * kHashedPieceBytes, offset + bytes));
  });
  return Sha256().add(hashes.data(), hashes.size() * sizeof(size_t)).finish().substr(0, 16);
}

std::string file_sha256(const fs::path& path) {
  const File file(path, File::Open::kRead);
  Sha256 hash;
  for (int64_t offset = 0, size = file.size(); offset < size; offset += kHashedPieceBytes) {
    hash.add(read_piece(file, offset, size));
  }
  return hash.finish();
}

}  // namespace bitsmith

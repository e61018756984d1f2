#include "engine/snapshot_file.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/safe_write.h"
#include "base/sha256.h"
#include "format/safetensors.h"

namespace bitsmith {

namespace {

constexpr std::string_view kSnapshotFormat = "bitsmith-snapshot-2";
// The last tensor: SHA-256, in hexadecimal, of all that comes before it.
constexpr int64_t kChecksumBytes = 64;

template <class T>
Bytes snapshot_bytes(const T& values) {
  return {reinterpret_cast<const uint8_t*>(values.data()), values.size() * sizeof(values[0])};
}

template <class T>
std::vector<T> snapshot_values(Bytes data) {
  std::vector<T> values(data.size() / sizeof(T));
  std::copy_n(data.data(), values.size() * sizeof(T), reinterpret_cast<uint8_t*>(values.data()));
  return values;
}

}  // namespace

void write_snapshot(const fs::path& path, const SequenceSnapshot& snapshot, std::string_view note) {
  std::vector<TensorLayout> tensors = {{"note", DType::kU8, {std::ssize(note)}},
                                       {"tokens", DType::kU32, {std::ssize(snapshot.tokens)}}};
  std::vector<Bytes> pieces = {snapshot_bytes(note), snapshot_bytes(snapshot.tokens)};
  if (snapshot.byte_cache) tensors.push_back({"byte_cache", DType::kU8, {0}});
  for (int index = 0; const auto& [cache, conv_tail, recurrent] : snapshot.state.layers) {
    tensors.push_back({fmt::format("{}.conv_tail", index), DType::kF32, {std::ssize(conv_tail)}});
    tensors.push_back({fmt::format("{}.recurrent", index), DType::kF32, {std::ssize(recurrent)}});
    tensors.push_back(
        {fmt::format("{}.blocks", index++), DType::kU8, {cache.blocks() - cache.dropped(), cache.block_bytes()}});
    pieces.insert(pieces.end(), {snapshot_bytes(conv_tail), snapshot_bytes(recurrent)});
    for (int64_t block = cache.dropped(); block < cache.blocks(); ++block)
      pieces.emplace_back(cache.block(block), cache.block_bytes());
  }
  tensors.push_back({"checksum", DType::kU8, {kChecksumBytes}});
  const std::string header = safetensors_header(tensors, kSnapshotFormat);
  pieces.insert(pieces.begin(), snapshot_bytes(header));
  Sha256 hash;
  for (const Bytes piece : pieces) hash.add(piece.data(), piece.size());
  const std::string checksum = hash.finish();
  pieces.push_back(snapshot_bytes(checksum));
  replace_file(path, [&](const File& file) {
    for (int64_t offset = 0; const Bytes piece : pieces) {
      file.write_at(offset, piece.data(), std::ssize(piece));
      offset += std::ssize(piece);
    }
  });
}

SavedSnapshot read_snapshot(const fs::path& path) {
  const MappedFile file(path);
  Safetensors stored = parse_safetensors(file.bytes(), path.string());
  const auto require = [&](bool condition) {
    if (!condition)
      fail(ErrorKind::kInput, "{} is not a prompt cache that this version of bitsmith saved; make it again",
           path.string());
  };
  std::map<std::string, const StoredTensor*> by_name;
  for (const StoredTensor& tensor : stored.tensors) by_name[tensor.name] = &tensor;
  const auto tensor = [&](const std::string& name) -> const StoredTensor& {
    require(by_name.contains(name));
    return *by_name[name];
  };
  require(stored.metadata["format"] == kSnapshotFormat);
  const Bytes checksum = tensor("checksum").data;
  const std::string expected = Sha256().add(file.bytes().data(), checksum.data() - file.bytes().data()).finish();
  if (!std::ranges::equal(checksum, snapshot_bytes(expected))) {
    fail(ErrorKind::kInput, "{} is a damaged prompt cache; make it again", path.string());
  }

  const Bytes note = tensor("note").data;
  SavedSnapshot saved{{snapshot_values<Token>(tensor("tokens").data)}, {note.begin(), note.end()}};
  saved.snapshot.byte_cache = by_name.contains("byte_cache");
  constexpr int64_t kBlock = KvCache::kBlockPositions;
  const int64_t all_blocks = ceil_div(std::ssize(saved.snapshot.tokens), kBlock);
  for (int index = 0; by_name.contains(fmt::format("{}.blocks", index)); ++index) {
    LayerState& layer = saved.snapshot.state.layers.emplace_back();
    layer.conv_tail = snapshot_values<float>(tensor(fmt::format("{}.conv_tail", index)).data);
    layer.recurrent = snapshot_values<float>(tensor(fmt::format("{}.recurrent", index)).data);
    const StoredTensor& blocks = tensor(fmt::format("{}.blocks", index));
    require(blocks.type == DType::kU8 && blocks.shape.size() == 2 && blocks.shape[0] <= all_blocks);
    if (blocks.data.empty()) continue;
    const int64_t dropped = all_blocks - blocks.shape[0], block_bytes = blocks.shape[1];
    layer.cache.drop_before(dropped * kBlock);
    layer.cache.prepare(dropped * kBlock, all_blocks * kBlock, block_bytes);
    for (int64_t block = 0; block < blocks.shape[0]; ++block) {
      std::copy_n(&blocks.data[block * block_bytes], block_bytes, layer.cache.block(dropped + block));
    }
  }
  file.check_unchanged();
  return saved;
}

}  // namespace bitsmith

#include <gmock/gmock.h>

#include <random>

#include "format/affine.h"
#include "format/shard_set.h"
#include "format/shard_writer.h"
#include "support/errors.h"
#include "support/files.h"

namespace bitsmith {
namespace {

using ::testing::ElementsAreArray;
using ::testing::HasSubstr;

std::vector<uint8_t> random_bytes(int64_t count, std::mt19937& random, unsigned below = 256) {
  std::vector<uint8_t> bytes(count);
  for (uint8_t& byte : bytes) byte = random() % below;
  return bytes;
}

std::vector<TensorLayout> random_layout(std::mt19937& random) {
  constexpr DType kTypes[] = {DType::kF32, DType::kF16, DType::kBf16, DType::kFp8, DType::kU32};
  std::vector<TensorLayout> layout(1 + random() % 12);
  for (size_t i = 0; i < layout.size(); ++i) {
    layout[i] = {fmt::format("tensor \"{}\"", i), kTypes[random() % 5], Shape(random() % 4)};
    for (int64_t& size : layout[i].shape) size = 1 + random() % 9;
  }
  return layout;
}

std::string random_file(std::mt19937& random) {
  const std::vector<TensorLayout> layout = random_layout(random);
  std::string file = safetensors_header(layout, "pt");
  for (const TensorLayout& tensor : layout) file.append(tensor.bytes(), 'x');
  return file;
}

Bytes bytes_of(std::string_view text) { return {reinterpret_cast<const uint8_t*>(text.data()), text.size()}; }

TEST(Affine, CodesAreALittleEndianBitStream) {
  std::mt19937 random(1);
  for (const int bits : kAffineBits) {
    const std::vector<uint8_t> codes = random_bytes(96, random, 1U << bits);
    std::vector<uint8_t> expected(codes.size() * bits / 8), packed(expected.size()), unpacked(codes.size());
    for (size_t bit = 0; bit < codes.size() * bits; ++bit) {
      expected[bit / 8] |= (codes[bit / bits] >> bit % bits & 1) << bit % 8;
    }
    pack_codes(codes, bits, packed.data());
    unpack_codes(expected.data(), bits, unpacked);
    EXPECT_EQ(packed, expected) << bits;
    EXPECT_EQ(unpacked, codes) << bits;
  }
}

TEST(Shards, AnyLayoutComesBackAligned) {
  std::mt19937 random(2);
  for (int round = 0; round < 30; ++round) {
    const testing::TempFolder folder;
    const std::vector<TensorLayout> layout = random_layout(random);
    std::vector<std::vector<uint8_t>> contents;
    const ShardWriter writer(folder.path(), layout, {.max_shard_bytes = 500});
    for (const TensorLayout& tensor : layout) {
      writer.write(tensor.name, 0, contents.emplace_back(random_bytes(tensor.bytes(), random)));
    }
    if (round % 2 == 0) writer.write_index(0);

    const ShardSet shards(folder.path());
    for (size_t i = 0; i < layout.size(); ++i) {
      const StoredTensor* found = shards.find(layout[i].name);
      ASSERT_NE(found, nullptr);
      EXPECT_EQ(found->shape, layout[i].shape);
      EXPECT_THAT(contents[i], ElementsAreArray(found->data.data(), found->data.size()));
      EXPECT_EQ(reinterpret_cast<uintptr_t>(found->data.data()) % dtype_bytes(found->type), 0U);
    }
  }
}

TEST(Shards, AnIndexCannotNameAFileOutsideTheFolder) {
  const testing::TempFolder folder;
  write_file(folder / kShardIndexName, R"({"weight_map": {"a": "x/../../other.safetensors"}})");
  EXPECT_THAT(testing::error_of([&] { const ShardSet shards(folder.path()); }), HasSubstr("outside the folder"));
}

TEST(Safetensors, AFileCutAnywhereIsRefused) {
  std::mt19937 random(3);
  const std::string file = random_file(random);
  for (size_t size = 0; size < file.size(); size += 1 + size / 8) {
    EXPECT_THAT(testing::error_of([&] { parse_safetensors(bytes_of(file).first(size), "cut"); }), HasSubstr("fetch"));
  }
}

TEST(Safetensors, ADamagedHeaderIsRefusedOrStaysInsideTheFile) {
  std::mt19937 random(4);
  int accepted = 0, refused = 0;
  for (int round = 0; round < 400; ++round) {
    std::string file = random_file(random);
    file[file.find_first_of("0123456789", random() % file.rfind(']')) % file.size()] = "0123456789-e"[random() % 12];
    try {
      const Bytes whole = bytes_of(file);
      for (const StoredTensor& tensor : parse_safetensors(whole, "damaged").tensors) {
        EXPECT_LE(tensor.data.data() + tensor.data.size(), whole.data() + whole.size());
        EXPECT_TRUE(tensor.type == DType::kOther || std::ssize(tensor.data) == tensor.bytes());
      }
      ++accepted;
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), HasSubstr("damaged"));
      ++refused;
    }
  }
  EXPECT_GT(accepted, 20);
  EXPECT_GT(refused, 20);
}

}  // namespace
}  // namespace bitsmith

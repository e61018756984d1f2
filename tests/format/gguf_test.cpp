#include "format/gguf.h"

#include <gmock/gmock.h>

#include <random>

#include "support/errors.h"

namespace bitsmith {
namespace {

struct GgufEntry {
  std::string name;
  uint32_t type = 0;
  std::vector<uint64_t> sizes;  // innermost first
  uint64_t offset = 0;
};

// A file with one value of each kind that is kept.
struct GgufDraft {
  uint32_t version = 3, alignment = 32;
  std::vector<GgufEntry> entries = {{"a", 0, {8}, 0}, {"b", 8, {32, 2}, 32}};
  size_t data_bytes = 100;

  std::vector<uint8_t> file() const {
    std::vector<uint8_t> bytes = {'G', 'G', 'U', 'F'};
    const auto put = [&](int size, uint64_t value) {
      for (int i = 0; i < size; ++i) bytes.push_back(static_cast<uint8_t>(value >> (8 * i)));
    };
    const auto put_text = [&](std::string_view text) {
      put(8, text.size());
      bytes.insert(bytes.end(), text.begin(), text.end());
    };
    put(4, version), put(8, entries.size()), put(8, 3);
    put_text("general.alignment"), put(4, 4), put(4, alignment);
    put_text("tokens"), put(4, 9), put(4, 8), put(8, 2), put_text("x"), put_text("yz");
    put_text("scores"), put(4, 9), put(4, 2), put(8, 2), put(4, 7);
    for (const GgufEntry& entry : entries) {
      put_text(entry.name), put(4, entry.sizes.size());
      for (const uint64_t size : entry.sizes) put(8, size);
      put(4, entry.type), put(8, entry.offset);
    }
    bytes.resize(round_up(std::ssize(bytes), std::max(alignment, 1U)) + data_bytes);
    return bytes;
  }
};

GgufDraft random_draft(std::mt19937& random) {
  GgufDraft draft{.alignment = 1U << (random() % 7), .entries = {}, .data_bytes = 0};
  for (size_t i = 0, count = 1 + random() % 4; i < count; ++i) {
    const GgufType& type = gguf_types()[random() % gguf_types().size()];
    const uint64_t blocks = 1 + random() % 2, rows = 1 + random() % 3;
    const uint64_t offset = round_up(static_cast<int64_t>(draft.data_bytes), draft.alignment);
    draft.entries.push_back({std::to_string(i), type.id, {blocks * type.block_weights, rows}, offset});
    draft.data_bytes = offset + blocks * rows * type.block_bytes;
  }
  return draft;
}

std::string gguf_error(const std::vector<uint8_t>& file) {
  return testing::error_of([&] { parse_gguf(file, "m.gguf"); });
}

TEST(Gguf, ReadsWhatWasWrittenAndNoShorterFile) {
  std::mt19937 random(1);
  for (int round = 0; round < 10; ++round) {
    const GgufDraft draft = random_draft(random);
    const std::vector<uint8_t> file = draft.file();
    const Gguf gguf = parse_gguf(file, "m.gguf");
    EXPECT_THAT(*gguf.find<std::vector<std::string_view>>("tokens"), ::testing::ElementsAre("x", "yz"));
    EXPECT_EQ(gguf.find<double>("tokens"), nullptr);
    ASSERT_EQ(gguf.tensors.size(), draft.entries.size());
    for (size_t i = 0; i < gguf.tensors.size(); ++i) {
      const GgufEntry& entry = draft.entries[i];
      EXPECT_EQ(gguf.tensors[i].shape, Shape(entry.sizes.rbegin(), entry.sizes.rend()));
      EXPECT_EQ(gguf.tensors[i].data.data(), &file[file.size() - draft.data_bytes + entry.offset]);
    }
    for (auto end = file.begin(); end != file.end(); ++end) {
      ASSERT_THAT(gguf_error({file.begin(), end}), ::testing::StartsWith("m.gguf is not a sound GGUF file"));
    }
  }
}

TEST(Gguf, ADamagedHeaderIsRefusedOrStaysInsideTheFile) {
  std::mt19937 random(2);
  int accepted = 0, refused = 0;
  for (int round = 0; round < 4000; ++round) {
    const GgufDraft draft = random_draft(random);
    std::vector<uint8_t> file = draft.file();
    file[random() % (file.size() - draft.data_bytes)] = random() % 2 == 0 ? 0xFF : random();
    try {
      for (const GgufTensor& tensor : parse_gguf(file, "m.gguf").tensors) {
        ASSERT_TRUE(tensor.data.data() > file.data() && &tensor.data.back() <= &file.back());
        ASSERT_EQ(std::ssize(tensor.data), tensor.type->bytes(TensorLayout{.shape = tensor.shape}.elements()));
      }
      ++accepted;
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(accepted, 100);
  EXPECT_GT(refused, 100);
}

TEST(Gguf, NamesEachFault) {
  const auto with_second = [](GgufEntry entry) { return GgufDraft{.entries = {{"a", 0, {8}, 0}, std::move(entry)}}; };
  const std::pair<GgufDraft, const char*> cases[] = {
      {{}, "<no error"},
      {{.version = 1}, "GGUF version 1"},
      {{.version = 3U << 24}, "big-endian"},
      {{.alignment = 0}, "not a power of two"},
      {{.alignment = 24}, "not a power of two"},
      {with_second({"a", 0, {8}, 32}), "tensor a twice"},
      {with_second({"b", 0, {8}, 0}), "overlap"},
      {with_second({"b", 0, {8}, 40}), "does not start at a multiple of 32"},
      {with_second({"b", 0, {8}, uint64_t{0} - 32}), "ends before tensor b"},
      {with_second({"b", 0, {1ULL << 32, 1ULL << 32}, 32}), "a size of tensor b is 4294967296"},
      {with_second({"b", 0, {8, 0}, 32}), "tensor b is empty"},
      {with_second({"b", 0, {1, 1, 1, 1, 1}, 32}), "5 dimensions"},
      {with_second({"b", 8, {16, 2}, 32}), "not whole blocks of Q8_0"},
      {with_second({"b", 17, {256}, 32}), "has type IQ2_XS"},
      {with_second({"b", 139, {256}, 32}), "has type number 139"},
      {with_second({std::string(kMaxGgufNameBytes + 1, 'b'), 0, {8}, 32}), "over the limit of 1024"},
  };
  for (const auto& [draft, message] : cases) EXPECT_THAT(gguf_error(draft.file()), ::testing::HasSubstr(message));
}

}  // namespace
}  // namespace bitsmith

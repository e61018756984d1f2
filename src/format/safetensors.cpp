#include "format/safetensors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/scalar.h"

namespace bitsmith {

namespace {

constexpr int64_t kLengthBytes = 8;
// Far above any real tensor, and low enough that sums and products of sizes cannot overflow.
constexpr int64_t kMaxTensorNumber = int64_t{1} << 48;

struct HeaderEntry {
  StoredTensor tensor;
  int64_t begin = 0, end = 0;
};

bool read_sizes(const SortedJson& entry, const char* key, Shape& sizes) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return false;
  for (const SortedJson& size : *list) {
    if (!size.is_number_unsigned() || size.get<uint64_t>() > kMaxTensorNumber) return false;
    sizes.push_back(size.get<int64_t>());
  }
  return true;
}

HeaderEntry parse_header_entry(const std::string& name, const SortedJson& entry, std::string_view file) {
  StoredTensor tensor;
  Shape offsets;
  if (!entry.contains("dtype") || !entry["dtype"].is_string() || !read_sizes(entry, "shape", tensor.shape) ||
      !read_sizes(entry, "data_offsets", offsets) || offsets.size() != 2 || offsets[0] > offsets[1]) {
    fail(ErrorKind::kInput, "{}: tensor {} has no valid dtype, shape and data_offsets; fetch the file again", file,
         name);
  }
  tensor.name = name;
  tensor.type_name = entry["dtype"].get<std::string>();
  tensor.type = dtype_named(tensor.type_name);
  double elements = 1;
  for (const int64_t size : tensor.shape) elements *= static_cast<double>(std::max<int64_t>(size, 1));
  if (elements > static_cast<double>(kMaxTensorNumber) ||
      (tensor.type != DType::kOther && tensor.bytes() != offsets[1] - offsets[0])) {
    fail(ErrorKind::kInput, "{}: tensor {} has {} bytes, which does not fit its type and shape; fetch the file again",
         file, name, offsets[1] - offsets[0]);
  }
  return {std::move(tensor), offsets[0], offsets[1]};
}

std::string_view header_text(Bytes file, std::string_view name) {
  const std::string_view text(reinterpret_cast<const char*>(file.data()), file.size());
  refuse_lfs_pointer(text, name);
  if (std::ssize(file) < kLengthBytes) {
    fail(ErrorKind::kInput, "{} has only {} bytes, too few for a safetensors file; fetch it again", name, file.size());
  }
  const auto length = load_unaligned<uint64_t>(file.data());
  if (length > kMaxSafetensorsHeaderBytes) {
    fail(ErrorKind::kInput, "{} is not a safetensors file: its header would pass the limit of {} bytes; fetch it again",
         name, kMaxSafetensorsHeaderBytes);
  }
  if (length > file.size() - kLengthBytes) {
    fail(ErrorKind::kInput, "{} is cut short: it has {} bytes and its header alone needs {}; fetch it again", name,
         file.size(), length + kLengthBytes);
  }
  return text.substr(kLengthBytes, length);
}

}  // namespace

std::string format_shape(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

int64_t TensorLayout::elements() const {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

Safetensors parse_safetensors(Bytes file, std::string_view name) {
  const std::string_view text = header_text(file, name);
  const SortedJson header = parse_sorted_json(text, name);
  if (!header.is_object()) fail(ErrorKind::kInput, "{}: the header is not a JSON object; fetch the file again", name);

  Safetensors result;
  std::vector<HeaderEntry> entries;
  for (const auto& item : header.items()) {
    if (item.key() != "__metadata__") {
      entries.push_back(parse_header_entry(item.key(), item.value(), name));
      continue;
    }
    for (const auto& field : item.value().items()) {
      if (field.value().is_string()) result.metadata[field.key()] = field.value().get<std::string>();
    }
  }
  std::ranges::sort(entries, {}, [](const HeaderEntry& entry) { return std::pair(entry.begin, entry.end); });

  const int64_t start = kLengthBytes + std::ssize(text);
  int64_t end = 0;
  for (const HeaderEntry& entry : entries) {
    if (entry.begin < end) {
      fail(ErrorKind::kInput, "{}: tensor {} overlaps another; fetch the file again", name, entry.tensor.name);
    }
    end = entry.end;
  }
  if (start + end > std::ssize(file)) {
    fail(ErrorKind::kInput, "{} is cut short: expected {} bytes, found {}; fetch it again", name, start + end,
         file.size());
  }
  for (HeaderEntry& entry : entries) {
    entry.tensor.data = file.subspan(start + entry.begin, entry.end - entry.begin);
    result.tensors.push_back(std::move(entry.tensor));
  }
  return result;
}

std::string safetensors_header(std::span<const TensorLayout> tensors, std::string_view format) {
  SortedJson header;
  header["__metadata__"]["format"] = format;
  int64_t offset = 0;
  for (const TensorLayout& tensor : tensors) {
    SortedJson& entry = header[tensor.name];
    entry["dtype"] = dtype_name(tensor.type);
    entry["shape"] = tensor.shape;
    entry["data_offsets"] = Shape{offset, offset + tensor.bytes()};
    offset += tensor.bytes();
  }
  std::string text = header.dump();
  text.resize(round_up(kLengthBytes + std::ssize(text), 64) - kLengthBytes, ' ');
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

}  // namespace bitsmith

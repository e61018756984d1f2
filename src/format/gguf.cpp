#include "format/gguf.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/scalar.h"
#include "base/units.h"

namespace bitsmith {

namespace {

class GgufParser {
 public:
  GgufParser(Bytes file, std::string_view name) : file_(file), name_(name) {}

  Gguf parse() {
    read_magic();
    const int64_t tensors = count(kMaxGgufEntries, "the number of tensors");
    const int64_t keys = count(kMaxGgufEntries, "the number of metadata keys");
    Gguf gguf;
    for (int64_t i = 0; i < keys; ++i) {
      const std::string_view key = text(kMaxGgufNameBytes);
      if (!gguf.metadata.emplace(key, value(number<uint32_t>())).second) refuse(fmt::format("it has {} twice", key));
    }
    std::vector<Extent> extents;
    for (int64_t i = 0; i < tensors; ++i) extents.push_back(read_tensor(gguf.tensors.emplace_back()));
    place_tensors(extents, alignment(gguf), gguf.tensors);
    return gguf;
  }

 private:
  enum ValueType : uint32_t { kU8, kI8, kU16, kI16, kU32, kI32, kF32, kBool, kString, kArray, kU64, kI64, kF64 };
  static constexpr int kMaxDimensions = 4;
  static constexpr int64_t kMaxWeights = int64_t{1} << 48;

  struct Extent {
    uint64_t offset;
    int64_t bytes;
  };

  [[noreturn]] void refuse(std::string_view cause) const {
    fail(ErrorKind::kInput, "{} is not a sound GGUF file: {}; fetch or make it again", name_, cause);
  }

  const uint8_t* take(int64_t bytes) {
    if (bytes > std::ssize(file_) - place_) refuse("it ends inside its header");
    if (bytes > kMaxGgufHeaderBytes - place_) {
      refuse(fmt::format("its header is over the limit of {}", format_size(kMaxGgufHeaderBytes)));
    }
    return file_.data() + std::exchange(place_, place_ + bytes);
  }

  template <class T>
  T number() {
    return load_unaligned<T>(take(sizeof(T)));
  }

  int64_t count(int64_t limit, std::string_view what) {
    const auto found = number<uint64_t>();
    if (found > static_cast<uint64_t>(limit)) refuse(fmt::format("{} is {}, over the limit of {}", what, found, limit));
    return static_cast<int64_t>(found);
  }

  std::string_view text(int64_t limit) {
    const int64_t length = count(limit, "the length of a string");
    return {reinterpret_cast<const char*>(take(length)), static_cast<size_t>(length)};
  }

  void read_magic() {
    if (file_.size() < 4 || std::string_view(reinterpret_cast<const char*>(take(4)), 4) != "GGUF") {
      refuse("it does not start with \"GGUF\"");
    }
    const auto version = number<uint32_t>();
    if (version == 2 || version == 3) return;
    fail(ErrorKind::kInput, "{} is {}, and only little-endian GGUF 2 and 3 are read; convert the model again", name_,
         version != 0 && version % 65'536 == 0 ? "big-endian" : fmt::format("GGUF version {}", version));
  }

  double scalar(uint32_t type) {
    switch (type) {
      case kU8:
      case kBool: return number<uint8_t>();
      case kI8: return number<int8_t>();
      case kU16: return number<uint16_t>();
      case kI16: return number<int16_t>();
      case kU32: return number<uint32_t>();
      case kI32: return number<int32_t>();
      case kF32: return number<float>();
      case kU64: return static_cast<double>(number<uint64_t>());
      case kI64: return static_cast<double>(number<int64_t>());
      case kF64: return number<double>();
      default: refuse(fmt::format("a value has type {} where a number or a string must stand", type));
    }
  }

  // Nothing is reserved by a count, so memory grows only with the bytes that are really there.
  Gguf::Value value(uint32_t type) {
    if (type == kString) return text(kMaxGgufHeaderBytes);
    if (type != kArray) return scalar(type);
    const auto element_type = number<uint32_t>();
    const int64_t length = count(kMaxGgufHeaderBytes, "the length of an array");
    if (element_type != kString) {
      for (int64_t i = 0; i < length; ++i) scalar(element_type);
      return {};
    }
    std::vector<std::string_view> strings;
    for (int64_t i = 0; i < length; ++i) strings.push_back(text(kMaxGgufHeaderBytes));
    return strings;
  }

  const GgufType& tensor_type(std::string_view tensor) {
    const auto id = number<uint32_t>();
    if (const GgufType* type = find_gguf_type(id)) return *type;
    std::string known;
    for (const GgufType& type : gguf_types()) known += fmt::format("{}{}", known.empty() ? "" : ", ", type.name);
    fail(ErrorKind::kInput, "{}: tensor {} has type {}, which is not read; use a file that has only {}", name_, tensor,
         gguf_type_name(id), known);
  }

  Extent read_tensor(GgufTensor& tensor) {
    tensor.name = text(kMaxGgufNameBytes);
    if (!tensor_names_.insert(tensor.name).second) refuse(fmt::format("it has tensor {} twice", tensor.name));
    const auto dimensions = number<uint32_t>();
    if (dimensions < 1 || dimensions > kMaxDimensions) {
      refuse(fmt::format("tensor {} has {} dimensions, not 1 to {}", tensor.name, dimensions, kMaxDimensions));
    }
    int64_t weights = 1;
    for (uint32_t i = 0; i < dimensions; ++i) {
      const int64_t size = count(kMaxWeights / weights, fmt::format("a size of tensor {}", tensor.name));
      if (size == 0) refuse(fmt::format("tensor {} is empty", tensor.name));
      tensor.shape.insert(tensor.shape.begin(), size);
      weights *= size;
    }
    tensor.type = &tensor_type(tensor.name);
    if (tensor.shape.back() % tensor.type->block_weights != 0) {
      refuse(fmt::format("tensor {} has rows of {}, which are not whole blocks of {}", tensor.name, tensor.shape.back(),
                         tensor.type->name));
    }
    return {number<uint64_t>(), tensor.type->bytes(weights)};
  }

  int64_t alignment(const Gguf& gguf) const {
    constexpr std::string_view kKey = "general.alignment";
    if (!gguf.metadata.contains(kKey)) return 32;
    const double* given = gguf.find<double>(kKey);
    for (int64_t power = 1; given && power <= kMaxGgufAlignment; power *= 2) {
      if (*given == static_cast<double>(power)) return power;
    }
    refuse(fmt::format("{} is not a power of two up to {}", kKey, kMaxGgufAlignment));
  }

  void place_tensors(const std::vector<Extent>& extents, int64_t step, std::vector<GgufTensor>& tensors) const {
    const Bytes data = file_.subspan(std::min(round_up(place_, step), static_cast<int64_t>(file_.size())));
    for (size_t i = 0; i < tensors.size(); ++i) {
      const auto [offset, bytes] = extents[i];
      if (offset % step != 0)
        refuse(fmt::format("tensor {} does not start at a multiple of {}", tensors[i].name, step));
      if (offset > data.size() || static_cast<uint64_t>(bytes) > data.size() - offset) {
        refuse(fmt::format("it ends before tensor {} does", tensors[i].name));
      }
      tensors[i].data = data.subspan(offset, bytes);
    }
    std::ranges::sort(tensors, {}, [](const GgufTensor& tensor) { return tensor.data.data(); });
    for (size_t i = 1; i < tensors.size(); ++i) {
      if (&tensors[i - 1].data.back() < tensors[i].data.data()) continue;
      refuse(fmt::format("tensors {} and {} overlap", tensors[i - 1].name, tensors[i].name));
    }
  }

  Bytes file_;
  std::string_view name_;
  int64_t place_ = 0;
  std::set<std::string_view> tensor_names_;
};

}  // namespace

Gguf parse_gguf(Bytes file, std::string_view name) { return GgufParser(file, name).parse(); }

}  // namespace bitsmith

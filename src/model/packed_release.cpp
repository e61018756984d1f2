#include "model/packed_release.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/scalar.h"
#include "base/strings.h"
#include "families/config_fields.h"
#include "model/fp8_scales.h"

namespace bitsmith {

namespace {

// Early GPTQ and AWQ releases keep them in a file of their own.
Json packing_settings(const fs::path& folder, const Json& config) {
  Json settings = Json::object();
  for (const char* name : {"quant_config.json", "quantize_config.json"}) {
    if (const Json file = fs::exists(folder / name) ? read_json(folder / name) : Json(); file.is_object())
      settings.update(file);
  }
  for (const Json* holder : {&text_fields(config), &config}) {
    for (const char* key : {"compression_config", "quantization_config"}) {
      if (holder->contains(key) && (*holder)[key].is_object()) settings.update((*holder)[key]);
    }
  }
  return settings;
}

// Those of every key with this ending, at any depth.
void collect_sizes(const Json& settings, std::string_view ending, std::vector<int64_t>& sizes) {
  if (!settings.is_object()) return;
  for (const auto& [key, value] : settings.items()) {
    if (key.ends_with(ending) && value.is_number_integer() && value > 0 && value <= kMaxWidth) sizes.push_back(value);
    collect_sizes(value, ending, sizes);
  }
}

std::string module_path_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

// In lower case. Empty if it is no string.
std::string text_setting(const Json& settings, const char* key) {
  const Json& setting = member_or_null(settings, key);
  return setting.is_string() ? lower_case(setting.get<std::string>()) : "";
}

bool all_zero(const StoredTensor& tensor) {
  const bool zero = std::ranges::all_of(tensor.data, [](uint8_t byte) { return byte == 0; });
  release_mapped(tensor.data);
  return zero;
}

}  // namespace

const StoredTensor* find_weight(const ShardSet& shards, const std::string& name) {
  if (const StoredTensor* plain = shards.find(name); plain != nullptr || !name.ends_with(".weight")) return plain;
  const StoredTensor* packed = shards.find(name + "_packed");
  return packed != nullptr ? packed : shards.find(module_path_of(name) + "qweight");
}

bool holds_packed_codes(const StoredTensor& tensor) {
  return tensor.name.ends_with(".weight_packed") || tensor.name.ends_with(".qweight") || tensor.type == DType::kI8;
}

std::string unpacked_name(const StoredTensor& codes) { return module_path_of(codes.name) + "weight"; }

bool is_companion(const ShardSet& shards, const std::string& name) {
  constexpr std::string_view kParts[] = {"scales", "qzeros", "g_idx", "weight_shape", "weight_g_idx"};
  const std::string path = module_path_of(name);
  return is_fp8_companion(name) ||
         (std::ranges::count(kParts, name.substr(path.size())) > 0 &&
          (shards.find(path + "qweight") != nullptr || shards.find(path + "weight_packed") != nullptr));
}

PackedRelease::PackedRelease(const fs::path& folder, const ShardSet& shards, const Json& config)
    : folder_(folder.string()), shards_(shards) {
  const Json settings = packing_settings(folder, config);
  const auto refuse = [&](const char* key) {
    fail(ErrorKind::kInput,
         "{} is quantized with {} {:.60}, which is not read; use the model's BF16 release, or a plain GPTQ, AWQ "
         "or compressed-tensors one",
         folder_, key, dump_json(settings[key]));
  };
  // Others use the same names and shapes for words in another order.
  const auto require = [&](const char* key, std::initializer_list<std::string_view> known) {
    if (const std::string text = text_setting(settings, key); !text.empty() && std::ranges::count(known, text) == 0)
      refuse(key);
  };
  require("quant_method", {"gptq", "awq", "compressed-tensors", "auto-round"});
  const std::string method = text_setting(settings, "quant_method");
  if (method == "auto-round") require("packing_format", {"auto_round:auto_gptq", "auto_round:auto_awq"});
  if (method == "auto-round" && !settings.contains("packing_format")) refuse("quant_method");
  for (const char* key : {"checkpoint_format", "format", "version"}) {
    if (method == "compressed-tensors" ||
        (method != "awq" && settings.contains("quant_method") && key == std::string_view("version")))
      continue;
    require(key, {"gptq", "gptq_v2", "gemm"});
    zeros_less_one_ = zeros_less_one_ && text_setting(settings, key) != "gptq_v2";
  }
  // These rotate or correct the activations as the model runs.
  for (const char* key : {"transform_config", "rotation", "adapter"}) {
    if (settings.contains(key) && !settings[key].empty() && settings[key] != false) refuse(key);
  }
  collect_sizes(settings, "group_size", group_sizes_);
  collect_sizes(settings, "bits", bits_);
}

// Gathers the tensors of one matrix, and checks their types and shapes.
class PackedRelease::Reader {
 public:
  Reader(const PackedRelease& release, const StoredTensor& codes, int64_t rows, int64_t cols)
      : release_(release), codes_(codes), path_(module_path_of(codes.name)), rows_(rows), cols_(cols), parts_{&codes} {}

  Matrix read() {
    if (codes_.type != DType::kI32 && (codes_.type != DType::kI8 || !codes_.name.ends_with(".weight"))) refuse(codes_);
    matrix_.stored_rows = narrow(rows_);
    matrix_.codes.words = codes_.data;
    codes_.name.ends_with(".qweight") ? read_gptq_or_awq() : read_compressed_tensors();
    // Old GPTQ releases give every matrix a bias.
    if (const StoredTensor* bias = release_.shards_.find(path_ + "bias"); bias != nullptr && all_zero(*bias))
      parts_.push_back(bias);
    return {{rows_, cols_, matrix_}, parts_};
  }

 private:
  static int32_t narrow(int64_t size) { return static_cast<int32_t>(size); }
  int64_t words(int64_t numbers) const { return ceil_div(numbers * matrix_.bits, 32); }

  [[noreturn]] void refuse(const StoredTensor& part) const {
    fail(ErrorKind::kInput,
         "{}: tensor {} has type {} and shape {}, which is no packed integer form of a [{}, {}] matrix that is read; "
         "use the model's own config.json, or its BF16 release",
         release_.folder_, part.name, part.type_name, format_shape(part.shape), rows_, cols_);
  }

  const StoredTensor* optional_part(const char* name) {
    const StoredTensor* found = release_.shards_.find(path_ + name);
    return found != nullptr ? parts_.emplace_back(found) : nullptr;
  }

  const StoredTensor& part(const char* name) {
    if (const StoredTensor* found = optional_part(name)) return *found;
    fail(ErrorKind::kInput, "{}: tensor {} lacks its {}{}; fetch the model again", release_.folder_, codes_.name, path_,
         name);
  }

  Bytes integers(const StoredTensor& tensor, const Shape& shape) const {
    if (tensor.type != DType::kI32 || tensor.shape != shape) refuse(tensor);
    return tensor.data;
  }

  // The first of `widths` at which the codes have the shape that `shape_of` gives.
  template <class ShapeOf>
  bool find_bits(std::initializer_list<int8_t> widths, const ShapeOf& shape_of) {
    return std::ranges::any_of(widths, [&](int8_t bits) {
      matrix_.bits = bits;
      return codes_.shape == shape_of();
    });
  }

  // Returns the number of groups in a row.
  int64_t read_scales(const StoredTensor& scales, bool by_row) {
    const bool single = scales.elements() == 1;
    const int64_t groups = single ? 1 : scales.shape.size() == 2 ? scales.shape[by_row ? 1 : 0] : 0;
    const Shape expected = by_row ? Shape{rows_, groups} : Shape{groups, rows_};
    if (!is_float(scales.type) || groups < 1 || (!single && scales.shape != expected)) refuse(scales);
    const auto named =
        std::ranges::find(release_.group_sizes_, groups, [&](int64_t size) { return ceil_div(cols_, size); });
    if (named == release_.group_sizes_.end() && cols_ % groups != 0) refuse(scales);
    matrix_.group = narrow(named != release_.group_sizes_.end() ? *named : cols_ / groups);
    matrix_.scales = {scales.type, scales.data};
    matrix_.scale_row_stride = single ? 0 : by_row ? narrow(groups) : 1;
    matrix_.scale_group_stride = by_row ? 1 : narrow(rows_);
    return groups;
  }

  void read_order(const char* name) {
    if (const StoredTensor* order = optional_part(name)) matrix_.group_of_column = integers(*order, {cols_});
  }

  void read_gptq_or_awq() {
    const bool is_gptq = find_bits({4, 8, 3, 2}, [&] { return Shape{words(cols_), rows_}; });
    if (!is_gptq && (rows_ % 8 != 0 || !find_bits({4}, [&] { return Shape{cols_, words(rows_)}; }))) refuse(codes_);
    const int64_t groups = read_scales(part("scales"), false);
    matrix_.zeros = {integers(part("qzeros"), {groups, words(rows_)}), true, !is_gptq, 1, narrow(words(rows_))};
    matrix_.zeros_less_one = is_gptq && release_.zeros_less_one_;
    matrix_.codes = is_gptq ? PackedTable{codes_.data, false, false, narrow(rows_), 1}
                            : PackedTable{codes_.data, true, true, 1, narrow(words(rows_))};
    read_order("g_idx");
  }

  void read_compressed_tensors() {
    matrix_.signed_codes = codes_.type == DType::kI8;
    const bool fits = matrix_.signed_codes
                          ? cols_ % 4 == 0 && find_bits({8}, [&] { return Shape{rows_, cols_}; })
                          : find_bits({4, 8, 2, 3, 5, 6, 7, 1}, [&] { return Shape{rows_, words(cols_)}; });
    if (!fits || (matrix_.signed_codes && release_.shards_.find(path_ + "weight_scale") == nullptr)) refuse(codes_);
    matrix_.codes.stream_stride = narrow(words(cols_));
    const int64_t groups = read_scales(part("weight_scale"), true);
    const StoredTensor* zeros = optional_part("weight_zero_point");
    if (zeros != nullptr && zeros->type == DType::kI8 && zeros->shape == Shape{rows_, groups}) {
      matrix_.plain_zeros = zeros->data;
    } else if (zeros != nullptr && (zeros->type == DType::kI32 || !all_zero(*zeros))) {
      matrix_.zeros = {integers(*zeros, {words(rows_), groups}), true, false, narrow(groups), 1};
    }
    read_order("weight_g_idx");
    optional_part("weight_shape");
  }

  const PackedRelease& release_;
  const StoredTensor& codes_;
  std::string path_;
  int64_t rows_, cols_;
  std::vector<const StoredTensor*> parts_;
  PackedInts matrix_;
};

PackedRelease::Matrix PackedRelease::read(const StoredTensor& codes, int64_t rows, int64_t cols) const {
  return Reader(*this, codes, rows, cols).read();
}

Shape PackedRelease::shape_of(const StoredTensor& codes) const {
  if (codes.shape.size() != 2 || codes.type == DType::kI8) return codes.shape;
  const std::string path = module_path_of(codes.name);
  if (codes.name.ends_with(".qweight")) {
    const StoredTensor *scales = shards_.find(path + "scales"), *zeros = shards_.find(path + "qzeros");
    if (scales == nullptr || zeros == nullptr || zeros->shape.size() != 2 || scales->shape.size() != 2) return {};
    const int64_t rows = scales->shape[1], bits = rows > 0 ? 32 * zeros->shape[1] / rows : 0;
    const StoredTensor* order = shards_.find(path + "g_idx");
    if (codes.shape[1] != rows) return {rows, codes.shape[0]};
    return {rows, order != nullptr ? order->elements() : 32 * codes.shape[0] / std::max<int64_t>(bits, 1)};
  }
  // A dry run on a hub name has only zeros here.
  const StoredTensor* stated = shards_.find(path + "weight_shape");
  const int64_t cols = stated != nullptr && stated->data.size() == 16 ? load_unaligned<int64_t>(&stated->data[8]) : 0;
  const int64_t row_bits = 32 * codes.shape[1];
  return {codes.shape[0], cols > 0 && cols <= row_bits ? cols : row_bits / (bits_.empty() ? 4 : bits_.front())};
}

}  // namespace bitsmith

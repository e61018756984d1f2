#include "eval/scored_model.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "format/float_modes.h"
#include "model/gguf_model.h"
#include "text/vocabulary_file.h"

namespace bitsmith {

namespace {

constexpr const char* kGiveSource = "give the model's own source as --teacher";

struct TokenCheck {
  const std::string& teacher;
  const Tokenizer& expected;
  const std::string& model;

  [[noreturn]] void refuse(Token token, std::string_view found) const {
    fail(ErrorKind::kInput, R"(the tokenizers differ: id {} is "{}" in the teacher {} and "{}" in {}; {})", token,
         expected.token_name(token), teacher, found, model, kGiveSource);
  }
};

void check_folder_tokens(const fs::path& folder, const TokenCheck& check) {
  if (vocabulary_file(folder).empty()) {
    warn("{} has no tokenizer.json, so its token ids are taken to be the teacher's", check.model);
    return;
  }
  const Tokenizer found = Tokenizer::load(folder);
  // A re-saved tokenizer may name spare rows that the original leaves without text.
  for (Token token = 0; token < check.expected.size(); ++token) {
    if (!check.expected.has_text(token) || check.expected.token_name(token) == found.token_name(token)) continue;
    check.refuse(token, found.token_name(token));
  }
}

// llama.cpp's converter writes SentencePiece's mark as a space in added tokens.
std::string with_plain_spaces(std::string_view name) {
  constexpr std::string_view kMark = "\xE2\x96\x81";
  std::string text(name);
  for (size_t place = 0; (place = text.find(kMark, place)) != std::string::npos;)
    text.replace(place, kMark.size(), " ");
  return text;
}

void check_gguf_tokens(const GgufModel& model, const TokenCheck& check) {
  const std::vector<std::string_view>* names = model.tokens();
  if (!names) warn("{} has no tokenizer, so its token ids are taken to be the teacher's", check.model);
  for (Token token = 0; token < check.expected.size(); ++token) {
    const bool has_row = token < model.config().vocab;
    if (!check.expected.has_text(token) || (has_row && !names)) continue;
    const std::string_view found = has_row && token < std::ssize(*names) ? (*names)[token] : "";
    // A marker that only tokenizer.json knows, such as Gemma's for images, is dropped or left as padding.
    if (check.expected.is_special(token) && (found.empty() || found.starts_with("[PAD"))) continue;
    if (with_plain_spaces(found) != with_plain_spaces(check.expected.token_name(token))) check.refuse(token, found);
  }
}

}  // namespace

std::unique_ptr<TensorSource> open_scored_model(const NamedModel& model, const std::string& teacher_name,
                                                const ModelFiles& teacher, const Tokenizer& tokenizer) {
  const TokenCheck check{teacher_name, tokenizer, model.name};
  if (is_gguf_path(model.path)) {
    auto gguf = std::make_unique<GgufModel>(model.path, teacher.config_json());
    check_gguf_tokens(*gguf, check);
    return gguf;
  }
  auto files = std::make_unique<ModelFiles>(model.path, FloatModes::kRead);
  if (files->config().vocab != teacher.config().vocab) {
    fail(ErrorKind::kInput, "the vocabularies differ: {} tokens in the teacher {} and {} in {}; {}",
         teacher.config().vocab, teacher_name, files->config().vocab, model.name, kGiveSource);
  }
  check_folder_tokens(model.path, check);
  if (files->config_json().value("quantize_activations", Json()) == true) {
    warn("{} has MLX quantize its activations too, which these figures leave out", model.name);
  }
  return files;
}

std::string format_name(const TensorSource& model) {
  std::set<std::string_view> quantized;
  std::string_view plain;
  for (const TensorInfo& tensor : model.config().tensors()) {
    if (!tensor.is_matrix()) continue;
    const auto data = model.matrices(tensor).front().data;
    if (std::holds_alternative<Fp8Block>(data)) return "FP8";
    if (const auto* packed = std::get_if<PackedInts>(&data)) return fmt::format("INT{}", packed->bits);
    if (std::holds_alternative<Affine>(data)) quantized.insert("affine");
    if (const auto* floats = std::get_if<SmallFloats>(&data)) quantized.insert(floats->mode->name);
    if (const auto* blocks = std::get_if<GgufBlocks>(&data); blocks && blocks->type->block_weights > 1) {
      quantized.insert(blocks->type->name);
    }
    if (const auto* dense = std::get_if<Dense>(&data); dense && plain.empty()) plain = dtype_name(dense->type);
  }
  const char* container = dynamic_cast<const GgufModel*>(&model) ? "GGUF " : quantized.empty() ? "" : "MLX ";
  return container + (quantized.empty() ? std::string(plain) : fmt::format("{}", fmt::join(quantized, "+")));
}

}  // namespace bitsmith

#include "report/front_matter.h"

#include <fmt/format.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>
#include <vector>

#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "format/shard_set.h"

namespace bitsmith {

namespace {

// Bounds both the YAML that is parsed, at some hundred bytes of memory for each value, and what is copied from it.
constexpr int64_t kMaxYamlBytes = 1'000'000, kMaxEntries = 100;

// A key at the top level. Assigning to a YAML::Node would change every alias of it, so entries are never assigned.
struct YamlEntry {
  std::string key;
  YAML::Node value;
};

bool is_carried(std::string_view key) {
  if (key.starts_with("adapter_")) key.remove_prefix(key.find('_') + 1);
  return key.starts_with("license") || key.starts_with("extra_gated_") || key == "language" || key == "datasets";
}

// Aliases are written out in the new card, and a hostile card's may multiply or form a loop.
void check_expanded_size(const YAML::Node& node, int64_t& room, int depth = 0) {
  constexpr int kBytesPerValue = 100, kMaxDepth = 32;
  room -= kBytesPerValue + std::ssize(node.Scalar());
  if (room < 0 || depth > kMaxDepth) throw YAML::Exception(node.Mark(), "too large");
  for (const auto& item : node) {
    if (node.IsMap()) check_expanded_size(item.first, room, depth + 1);
    check_expanded_size(node.IsMap() ? item.second : item, room, depth + 1);
  }
}

// The tags, and the entries that the new card takes over.
std::vector<YamlEntry> read_front_matter(const fs::path& path) {
  if (!fs::is_regular_file(path) || fs::file_size(path) > kMaxCardBytes) return {};
  std::string text = read_file(path, kMaxCardBytes), yaml, line;
  std::erase(text, '\r');
  std::istringstream lines{std::string(without_bom(text))};
  const auto is_fence = [&] { return line.substr(0, line.find_last_not_of(" \t") + 1) == "---"; };
  if (!std::getline(lines >> std::ws, line) || !is_fence()) return {};
  while (std::getline(lines, line) && !is_fence()) yaml += line + "\n";
  try {
    int64_t room = kMaxYamlBytes;
    if (!lines || std::ssize(yaml) > room) throw YAML::Exception({}, "no end");
    // yaml-cpp lets a quote that is never closed swallow all that follows, and so this last key too.
    const YAML::Node card = YAML::Load(yaml + "bitsmith_end: 1\n");
    if (!card["bitsmith_end"]) throw YAML::Exception({}, "an open quote");
    std::vector<YamlEntry> entries;
    for (const auto& member : card) {
      const std::string& key = member.first.Scalar();
      if (!is_carried(key) && key != "tags") continue;
      room -= kMaxYamlBytes / kMaxEntries;
      check_expanded_size(member.first, room);
      check_expanded_size(member.second, room);
      entries.push_back({key, member.second});
    }
    return entries;
  } catch (const YAML::Exception&) {
    warn("{}: its front matter cannot be read; add the licence, the gating and the tags to the new card",
         path.string());
    return {};
  }
}

// yaml-cpp reads the escapes \_ and \N as bytes of Latin-1.
std::string scalar_text(std::string text) {
  for (size_t at = 0; (at += valid_utf8_prefix(std::string_view(text).substr(at))) < text.size();) {
    std::string character;
    append_utf8(character, static_cast<unsigned char>(text[at]));
    text.replace(at, 1, character);
  }
  return text;
}

// What was quoted stays quoted. By itself yaml-cpp would write "no" as no, which the hub reads as false.
void emit(const YAML::Node& node, YAML::Emitter& out) {
  if (node.IsScalar()) {
    const bool was_plain = node.Tag().empty() || node.Tag() == "?";
    out << (was_plain ? YAML::Auto : YAML::DoubleQuoted) << scalar_text(node.Scalar());
  } else if (node.size() == 0) {
    out << node;
  } else {
    out << (node.IsMap() ? YAML::BeginMap : YAML::BeginSeq);
    for (const auto& item : node) {
      if (node.IsMap()) emit(item.first, out);
      emit(node.IsMap() ? item.second : item, out);
    }
    out << (node.IsMap() ? YAML::EndMap : YAML::EndSeq);
  }
}

std::string to_yaml(const YAML::Node& node) {
  YAML::Emitter out;
  emit(node, out);
  return out.c_str();
}

// The hub's own tools do not indent a list.
std::string entry_lines(const std::string& key, const YAML::Node& value) {
  if (value.IsSequence() && value.size() > 0) return to_yaml(YAML::Node(key)) + ":\n" + to_yaml(value) + "\n";
  YAML::Emitter out;
  emit(value, out << YAML::BeginMap << scalar_text(key));
  return (out << YAML::EndMap).c_str() + std::string("\n");
}

// The scalars of a list, or a lone one.
std::vector<YAML::Node> list_items(const YAML::Node& value) {
  if (value.IsScalar()) return {value};
  std::vector<YAML::Node> items;
  for (const auto& item : value) {
    if (value.IsSequence() && item.IsScalar()) items.push_back(item);
  }
  return items;
}

void add_if_new(std::vector<YAML::Node>& items, const YAML::Node& item) {
  if (std::ranges::count(items, item.Scalar(), &YAML::Node::Scalar) == 0) items.push_back(item);
}

// The build holds both models, so the terms of both apply. Where each has a key, lists are joined, and any other value
// of the adapter's stands beside the source's as adapter_KEY.
void add_adapter_entries(const std::vector<YamlEntry>& adapter, std::vector<YamlEntry>& entries) {
  for (const auto& [key, value] : adapter) {
    if (!is_carried(key)) continue;
    const auto same = std::ranges::find(entries, key, &YamlEntry::key);
    if (same == entries.end()) {
      entries.push_back({key, value});
    } else if (key == "license" || key == "language" || key == "datasets") {
      std::vector<YAML::Node> items = list_items(same->value);
      const size_t before = items.size();
      for (const YAML::Node& item : list_items(value)) add_if_new(items, item);
      if (items.size() > before) same->value.reset(YAML::Node(items));
    } else if (to_yaml(same->value) != to_yaml(value)) {
      entries.push_back({"adapter_" + key, value});
    }
  }
}

// False for a tag that names a part which the build leaves out, the number format of the source, or a file format or
// library that only the source serves.
bool holds_for_build(std::string_view tag, bool has_tower) {
  std::string words = " " + lower_case(tag) + " ";
  std::ranges::replace_if(words, [](unsigned char letter) { return std::isalnum(letter) == 0; }, ' ');
  const auto has_any = [&](std::initializer_list<std::string> list) {
    return std::ranges::any_of(list, [&](const std::string& word) { return contains(words, " " + word + " "); });
  };
  if (!has_tower && has_any({"image", "vision", "visual", "video", "multimodal", "vlm", "vl"})) return false;
  return !has_any({"audio",
                   "speech",
                   "any to any",
                   "mtp",
                   "multi token prediction",
                   "fp8",
                   "gptq",
                   "awq",
                   "compressed tensors",
                   "int4",
                   "int8",
                   "w4a16",
                   "w8a16",
                   "w8a8",
                   "mxfp4",
                   "nvfp4",
                   "bitsandbytes",
                   "4 bit",
                   "8 bit",
                   "4bit",
                   "8bit",
                   "bf16",
                   "fp16",
                   "onnx",
                   "gguf",
                   "ggml",
                   "openvino",
                   "coreml",
                   "tflite",
                   "litert",
                   "tensorrt",
                   "exl2",
                   "exl3",
                   "transformers",
                   "pytorch",
                   "tf",
                   "jax",
                   "peft",
                   "vllm",
                   "text generation inference",
                   "endpoints compatible",
                   "custom code"});
}

}  // namespace

std::string card_front_matter(const fs::path& source_folder, const std::string& base_model, std::string_view relation,
                              bool has_tower) {
  std::vector<YamlEntry> entries = read_front_matter(source_folder / "README.md");
  add_adapter_entries(read_front_matter(source_folder / kOverlayFolder / "README.md"), entries);
  std::vector<YAML::Node> tags = {YAML::Node("mlx"), YAML::Node("bitsmith")};
  std::string kept;
  for (const auto& [key, value] : entries) {
    if (is_carried(key)) kept += entry_lines(key, value);
    if (key != "tags") continue;
    for (const YAML::Node& tag : list_items(value)) {
      if (holds_for_build(tag.Scalar(), has_tower)) add_if_new(tags, tag);
    }
  }
  std::string text =
      fmt::format("---\nlibrary_name: mlx\npipeline_tag: {}\n{}", has_tower ? "image-text-to-text" : "text-generation",
                  entry_lines("tags", YAML::Node(tags)));
  if (!base_model.empty())
    text += fmt::format("base_model: {}\nbase_model_relation: {}\n", dump_json(base_model), relation);
  // yaml-cpp quotes this control character but does not escape it, and the hub's parser would refuse the card.
  return replaced(text + kept, "\x7F", "\\x7F") + "---\n";
}

}  // namespace bitsmith

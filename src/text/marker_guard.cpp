#include "text/marker_guard.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/utf8.h"
#include "text/guard.h"

namespace bitsmith {

namespace {

constexpr std::string_view kReplyTags[] = {"<think>", "</think>", "<|channel>",  "<channel|>",
                                           "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>"};

// As a template's trim would leave it.
std::string_view without_last_spaces(std::string_view text) {
  for (size_t end = text.size(); end > 0 && is_unicode_space(previous_character(text, end));)
    text = text.substr(0, end);
  return text;
}

}  // namespace

MarkerGuard::MarkerGuard(const Tokenizer& tokenizer, std::string_view template_source) {
  std::vector<std::string_view> names;
  for (const Token token : tokenizer.control_tokens(template_source)) {
    // Gemma's runs of spaces are added tokens too.
    const std::string_view name = tokenizer.token_name(token);
    if (name.find_first_not_of(" \t\r\n") != std::string_view::npos) names.push_back(name);
  }
  std::ranges::sort(names);
  for (const std::string_view name : names) {
    if (markers_.empty() || !name.starts_with(markers_.back())) markers_.push_back(name);
    first_bytes_.set(static_cast<unsigned char>(name[0]));
  }
}

// Text that ends inside a marker counts, since the template may go on with the rest of it.
bool MarkerGuard::starts_marker(std::string_view text, bool keep_reply_tags) const {
  if (text.empty() || !first_bytes_[static_cast<unsigned char>(text[0])]) return false;
  const auto after = std::ranges::upper_bound(markers_, text);
  if (after != markers_.end() && after->starts_with(text)) return true;
  if (after == markers_.begin() || !text.starts_with(after[-1])) return false;
  return !keep_reply_tags || std::ranges::count(kReplyTags, after[-1]) == 0;
}

std::string MarkerGuard::protect_text(std::string_view given, bool keep_reply_tags) const {
  const std::string text = repair_utf8(given);
  const std::string_view trimmed = without_last_spaces(text);
  std::string guarded;
  guarded.reserve(text.size());
  for (size_t start = 0, end = 0; end < text.size(); start = end) {
    const char32_t character = next_character(text, end);
    guarded.append(text, start, end - start);
    if (character == kGuardCharacter ||
        starts_marker(trimmed.substr(std::min(start, trimmed.size())), keep_reply_tags)) {
      guarded += kGuard;
    }
  }
  return guarded;
}

Json MarkerGuard::protect(const Json& value, bool keep_reply_tags) const {
  if (value.is_string()) return protect_text(value.get_ref<const std::string&>(), keep_reply_tags);
  if (value.is_array()) {
    Json items = Json::array();
    for (const Json& item : value) items.push_back(protect(item, keep_reply_tags));
    return items;
  }
  if (!value.is_object()) return value;
  Json::object_t members;
  members.reserve(value.size());
  for (const auto& [key, item] : value.get_ref<const Json::object_t&>()) {
    members.emplace_back(protect_text(key, false), protect(item, keep_reply_tags && key == "content"));
  }
  return members;
}

Json MarkerGuard::protect(const Json& value) const { return protect(value, false); }

Json MarkerGuard::protect_messages(const Json& messages) const {
  Json guarded = Json::array();
  for (const Json& message : messages) {
    guarded.push_back(protect(message, message.at("role") == "system" || message.at("role") == "assistant"));
  }
  return guarded;
}

}  // namespace bitsmith

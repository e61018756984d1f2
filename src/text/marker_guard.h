#pragma once

#include <bitset>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/tokenizer.h"

namespace bitsmith {

// Keeps the markers that a user types, such as <|im_end|>, from becoming the tokens that frame a chat. It breaks each
// with kGuard, which passes through a template and which Tokenizer::encode_guarded() takes out again.
class MarkerGuard {
 public:
  // The markers are the tokenizer's special tokens, and the added tokens that the template writes.
  MarkerGuard(const Tokenizer& tokenizer, std::string_view template_source);

  // Every string and key in a value.
  Json protect(const Json& value) const;
  // The same, but system and assistant messages keep the tags of thinking and calls, which open no turn.
  Json protect_messages(const Json& messages) const;

 private:
  Json protect(const Json& value, bool keep_reply_tags) const;
  std::string protect_text(std::string_view text, bool keep_reply_tags) const;
  bool starts_marker(std::string_view text, bool keep_reply_tags) const;

  std::vector<std::string_view> markers_;  // sorted, and none starts with another; they belong to the tokenizer
  std::bitset<256> first_bytes_;
};

}  // namespace bitsmith

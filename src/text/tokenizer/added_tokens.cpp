#include "text/tokenizer/added_tokens.h"

#include <utf8proc.h>

#include <algorithm>

#include "base/error.h"
#include "base/utf8.h"

namespace bitsmith {

namespace {

bool is_word_character(char32_t character) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(character));
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC ||
         character == 0x200C || character == 0x200D;
}

bool touches_word(std::string_view text, size_t start, size_t end) {
  return (start > 0 && is_word_character(previous_character(text, start))) ||
         (end < text.size() && is_word_character(next_character(text, end)));
}

size_t start_of_spaces(std::string_view text, size_t floor, size_t offset) {
  for (size_t before = offset; offset > floor && is_unicode_space(previous_character(text, before));) offset = before;
  return offset;
}

size_t end_of_spaces(std::string_view text, size_t offset) {
  for (size_t after = offset; offset < text.size() && is_unicode_space(next_character(text, after));) offset = after;
  return offset;
}

}  // namespace

void AddedTokenFinder::add(const AddedToken& token) {
  if (token.text.empty()) return;
  if (token.text.size() > kMaxAddedTokenBytes) {
    fail(ErrorKind::kInput, "added token {} is longer than the limit of {} bytes", token.token, kMaxAddedTokenBytes);
  }
  uint64_t node = 0;
  for (const char byte : token.text) {
    const auto [edge, is_new] =
        edges_.try_emplace(node * 256 + static_cast<unsigned char>(byte), static_cast<uint32_t>(token_of_node_.size()));
    if (is_new) token_of_node_.push_back(-1);
    node = edge->second;
  }
  token_of_node_[node] = static_cast<int32_t>(tokens_.size());
  first_bytes_.set(static_cast<unsigned char>(token.text[0]));
  tokens_.push_back(token);
}

const AddedToken* AddedTokenFinder::longest_at(std::string_view text) const {
  const AddedToken* longest = nullptr;
  uint64_t node = 0;
  for (const char byte : text) {
    const auto edge = edges_.find(node * 256 + static_cast<unsigned char>(byte));
    if (edge == edges_.end()) break;
    node = edge->second;
    if (token_of_node_[node] >= 0) longest = &tokens_[token_of_node_[node]];
  }
  return longest;
}

void AddedTokenFinder::split(std::string_view text, FunctionRef<void(std::string_view)> on_text,
                             FunctionRef<void(Token)> on_token) const {
  size_t done = 0;
  for (size_t offset = 0; offset < text.size();) {
    size_t start = offset;
    const AddedToken* found =
        first_bytes_[static_cast<unsigned char>(text[start])] ? longest_at(text.substr(start)) : nullptr;
    offset += found != nullptr ? found->text.size() : 1;
    if (found == nullptr || (found->single_word && touches_word(text, start, offset))) continue;
    if (found->strips_left) start = start_of_spaces(text, done, start);
    if (start > done) on_text(text.substr(done, start - done));
    on_token(found->token);
    done = found->strips_right ? end_of_spaces(text, std::max(done, offset)) : offset;
  }
  if (done < text.size()) on_text(text.substr(done));
}

}  // namespace bitsmith

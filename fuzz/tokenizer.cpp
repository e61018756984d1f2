#include "text/tokenizer.h"

#include "base/utf8.h"
#include "target.h"

// The first line is a text, and the rest is tokenizer.json.
void bitsmith::fuzz(std::string_view input) {
  const std::string_view text = input.substr(0, input.find('\n'));
  const Tokenizer tokenizer = Tokenizer::parse(input.substr(text.size()), "input");
  const std::vector<Token> tokens = tokenizer.encode(text, AddSpecial::kYes);
  for (const Token token : tokens) BITSMITH_CHECK(token >= 0);
  BITSMITH_CHECK(is_valid_utf8(tokenizer.decode(tokens)));
}

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/error.h"
#include "cli/generation_flags.h"
#include "hub/hub.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

namespace bitsmith {

namespace {

class TokenizeCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {model_argument(model_),
            {.names = "--file", .target = &file_, .help = "UTF-8 text; - reads standard input", .required = true},
            {"--add-special-tokens", &add_special_, "Add what the tokenizer puts around a text, such as a begin token"},
            {.names = "--json", .target = &json_, .hidden = true}};
  }

  void run(Backend&) override {
    const std::string contents = read_file(file_ == "-" ? "/dev/stdin" : file_, kMaxEncodeBytes);
    if (!is_valid_utf8(contents)) {
      fail(ErrorKind::kInput, "{} is not UTF-8 at byte {}; save it as UTF-8", file_, valid_utf8_prefix(contents));
    }
    const auto text = std::string_view(contents).substr(contents.starts_with("\xEF\xBB\xBF") ? 3 : 0);
    const Tokenizer tokenizer = Tokenizer::load(ModelHeaders(model_).folder());
    const std::vector<Token> tokens = tokenizer.encode(text, add_special_ ? AddSpecial::kYes : AddSpecial::kNo);
    print_result(fmt::format("[{}]\n", fmt::join(tokens, ", ")));
  }

 private:
  std::string model_, file_;
  bool add_special_ = false, json_ = false;  // the output is JSON either way
};

const RegisterCommand<TokenizeCommand> kTokenizeCommand("tokenize", "Print a text's token ids as a JSON array",
                                                        "bitsmith tokenize --model out --file text.txt > ids.json");

}  // namespace

}  // namespace bitsmith

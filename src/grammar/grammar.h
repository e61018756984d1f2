#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/reply_parser.h"
#include "text/tokenizer.h"

// Constrained output, on XGrammar.
namespace bitsmith {

enum class ToolChoice { kAuto, kNone, kRequired };

// What a reply must be, after any thinking. The pointers are borrowed for the call, and may be null.
struct OutputRules {
  const Json* schema = nullptr;  // of the content, unless the reply is calls
  const Json* tools = nullptr;   // OpenAI's array; those marked "strict" get exactly their parameters
  ToolChoice tool_choice = ToolChoice::kAuto;
  std::string tool_name;  // with kRequired: one call, of this tool
  bool parallel_calls = true;
};

// False if any reply will do.
bool restricts_reply(const OutputRules& rules);

// The schema of JSON mode.
const Json& any_json_object();

// The replies that some rules allow. It never changes, and any number of requests and threads may share it.
class Grammar;

// Compiles rules for one tokenizer. It costs nothing until it is used. Copies share a cache, and any thread may use it.
class GrammarCompiler {
 public:
  explicit GrammarCompiler(Tokenizer tokenizer);

  // Null if the rules allow any reply. What cannot be enforced, or is past a limit, is an ErrorKind::kInput naming it.
  std::shared_ptr<const Grammar> compile(const OutputRules& rules, const ReplyFormat& format = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// Follows one answer through a grammar. Each mask is worked out on a thread of its own, from when the token before it
// is accepted, so that the model can run meanwhile.
class GrammarMatcher {
 public:
  // The stop tokens are allowed where the reply is whole, and nowhere else.
  GrammarMatcher(std::shared_ptr<const Grammar> grammar, std::span<const Token> stop_tokens);
  GrammarMatcher(GrammarMatcher&&) noexcept;
  GrammarMatcher& operator=(GrammarMatcher&&) noexcept;
  ~GrammarMatcher();

  // Whether the other calls would return at once. It waits for that no longer than `patience`.
  bool is_ready(std::chrono::microseconds patience);
  // Sets the logits of the tokens that cannot come next to −∞. A mask past its time limit is an ErrorKind::kInput.
  void mask(std::span<float> logits);
  // False, with nothing changed, if the token cannot come next.
  bool accept(Token token);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace bitsmith

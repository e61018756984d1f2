#pragma once

#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "server/engine_thread.h"
#include "server/reply_writer.h"
#include "server/served_model.h"

// What a client asks for, whichever protocol it speaks.
namespace bitsmith {

inline constexpr int kMaxChoices = 128, kMaxAnswers = 2048;  // for one prompt, and for one call

struct Chat {
  Json messages = Json::array(), tools = Json::array();  // as chat templates take them, which is OpenAI's chat form
  ToolChoice tool_choice = ToolChoice::kAuto;
  std::string tool_name;  // the one that is required, if any
  bool parallel_calls = true;
  std::optional<Json> schema;  // of the answer

  std::optional<Effort> effort;
  std::optional<int64_t> max_thinking_tokens;
  Json variables = Json::object();
  bool add_generation_prompt = true, continue_final_message = false;
};

using Prompt = std::variant<std::string, std::vector<Token>>;

struct ApiCall {
  std::variant<Chat, std::vector<Prompt>> input;
  Request settings;  // everything that does not follow from the input
  int choices = 1;   // answers to each prompt
  bool stream = false;
  std::unique_ptr<ReplyWriter> writer;
  std::vector<std::string> ignored;  // for the log: "the field 'x'"
};

// How the text that a model writes is to be read.
struct ReplyRules {
  std::optional<ReplyFormat> format;  // none: it is all content
  std::shared_ptr<const Json> tools;  // null unless calls are to be parsed
  bool one_tool_call = false;
};

struct PreparedCall {
  Batch batch;
  ReplyRules rules;
  bool needs_grammar = false;
};

// Renders and tokenizes. Throws an ApiError, or PromptTooLong.
PreparedCall prepare_call(const ApiCall& call, const ServedModel& model, int64_t context);
// For a call that needs one. It may take seconds.
void compile_grammar(const ApiCall& call, const ServedModel& model, PreparedCall& prepared);
int64_t count_prompt_tokens(const Chat& chat, const ServedModel& model, int64_t context);

}  // namespace bitsmith

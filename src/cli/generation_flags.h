#pragma once

#include <initializer_list>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "cli/command.h"
#include "engine/request.h"
#include "job/engine_settings.h"

// What the commands that run a model have in common.
namespace bitsmith {

Argument model_argument(std::string& model);
Argument activations_argument(std::string& activations);
Activations parse_activations(std::string_view activations);

// A usage error unless low ≤ value ≤ high.
void check_flag_range(std::string_view flag, int64_t value, int64_t low, int64_t high = INT64_MAX);

// How to sample and how long to go on, under mlx-lm's names.
struct AnswerFlags {
  void check() const;
  std::optional<int64_t> token_limit() const { return max_tokens < 0 ? std::nullopt : std::optional(max_tokens); }

  int64_t max_tokens = -1;  // as in mlx-lm, −1 is no limit
  std::optional<int64_t> max_thinking_tokens;
  Sampling sampling;
};

// Flags of mlx-lm that are not supported. They parse, so that the error can name them.
class RefusedFlags {
 public:
  void add_to(std::vector<Argument>& arguments, std::initializer_list<const char*> with_value,
              std::initializer_list<const char*> switches);
  void check() const;

 private:
  struct Flag {
    std::string name;
    std::vector<std::string> values;
    bool given = false;
  };
  std::list<Flag> flags_;
};

// The flags that generate, chat and serve all have.
struct RunFlags {
  // --model, the command's `own` flags, and then the rest.
  std::vector<Argument> around(std::vector<Argument> own);
  void check() const;

  std::string model, activations = "int8";
  std::optional<std::string> chat_template;
  bool allow_markers = false;
  AnswerFlags answer;
  EngineSettings engine;
  RefusedFlags refused;
};

// To standard output. On a terminal, control characters other than line ends and tabs are shown and not obeyed.
void print_generated_text(std::string_view text);

}  // namespace bitsmith

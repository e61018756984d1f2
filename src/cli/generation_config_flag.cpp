#include "cli/generation_config_flag.h"

#include "server/served_model.h"

namespace bitsmith {

void GenerationConfigFlag::add_to(std::vector<Argument>& arguments, AnswerFlags& answer) {
  for (Argument& argument : arguments) {
    if (argument.target == Argument::Target(&answer.max_tokens)) argument.target = &max_tokens_;
    if (argument.target == Argument::Target(&answer.sampling.top_k)) argument.target = &top_k_;
    for (size_t i = 0; i < numbers_.size(); ++i) {
      if (argument.target == Argument::Target(&(answer.sampling.*kNumbers[i]))) argument.target = &numbers_[i];
    }
  }
  arguments.push_back({"--use-generation-config", &given_,
                       "Take sampling defaults from the model's generation_config.json; sampling flags still win"});
}

void GenerationConfigFlag::apply(AnswerFlags& answer) const {
  answer.max_tokens = max_tokens_.value_or(answer.max_tokens);
  answer.sampling.top_k = top_k_.value_or(answer.sampling.top_k);
  for (size_t i = 0; i < numbers_.size(); ++i) {
    answer.sampling.*kNumbers[i] = numbers_[i].value_or(answer.sampling.*kNumbers[i]);
  }
}

void GenerationConfigFlag::apply_over(const fs::path& folder, AnswerFlags& answer) const {
  if (!given_) return;
  RequestDefaults defaults{answer.sampling, answer.token_limit()};
  read_generation_config(folder, defaults);
  answer.sampling = defaults.sampling;
  answer.max_tokens = defaults.max_tokens.value_or(-1);
  apply(answer);
}

}  // namespace bitsmith

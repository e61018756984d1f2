#pragma once

#include <random>
#include <string>
#include <vector>

#include "engine/prompt.h"
#include "support/files.h"
#include "synth/synth.h"

namespace bitsmith::testing {

// A tiny random quantized model with a byte-level tokenizer, ready for an engine.
struct TinyLanguageModel {
  static constexpr Token kEndOfTurn = 258;

  explicit TinyLanguageModel(const std::string& family)
      : folder(write(family)), model(folder), tokenizer(Tokenizer::load(folder)) {}

  Vocabulary vocabulary() const { return make_vocabulary(tokenizer); }
  Engine engine(const EngineOptions& options = {}) const { return {model, vocabulary(), *backend, options}; }

  fs::path write(const std::string& family) {
    synthesize_from_file(test_data("configs/" + family + ".json"), temp / "model", {.format = SynthFormat::kMlx}, pool);
    return temp / "model";
  }

  TempFolder temp;
  ThreadPool pool{2};
  std::unique_ptr<Backend> backend = make_backend("cpu", pool);
  fs::path folder;
  Model model;
  Tokenizer tokenizer;
};

// The flagship's architecture, made once.
inline const TinyLanguageModel& tiny_hybrid_model() {
  static const TinyLanguageModel model("qwen3_5_moe");
  return model;
}

// One token for each character.
inline std::string random_digits(size_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::string text(count, ' ');
  for (char& digit : text) digit = static_cast<char>('0' + random() % 10);
  return text;
}

}  // namespace bitsmith::testing

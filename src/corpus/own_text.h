#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "corpus/text_reader.h"

namespace bitsmith {

struct OwnTextOptions {
  int64_t total_tokens = 8192;  // prompts included
  int64_t max_reply_tokens = 512;
  uint64_t seed = 0;
  float temperature = 1;
  int64_t max_memory = 0;  // 0: no limit
};

// Has the model answer the prompts in turn, round and round, in batches, until there are total_tokens. Each sequence is
// a prompt through the chat template, the sampled reply, and its end token if it reached one.
// The result depends neither on the number of threads nor on max_memory.
std::vector<Sequence> write_own_text(const fs::path& model_folder, Backend& backend,
                                     std::span<const std::string_view> prompts, const OwnTextOptions& options);

// The same, kept in the ResultCache at `cache_folder` unless that is empty. Finished replies are saved on the way, so
// a run that is killed loses little.
std::vector<Sequence> cached_own_text(const fs::path& model_folder, Backend& backend,
                                      std::span<const std::string_view> prompts, const OwnTextOptions& options,
                                      const fs::path& cache_folder);

// A model that writes in place of another, wholly in memory and on the int8 kernels.
struct TextWriter {
  std::string identity;              // all that decides its weights
  std::function<fs::path()> folder;  // asked only if there is text to write, so it may make the model then
  int batch = 1;                     // replies under way at once; the text does not depend on it
  fs::path reader = {};              // the model whose tokens and template the text is to be in, if those are others
};

std::vector<Sequence> cached_own_text(const TextWriter& writer, Backend& backend,
                                      std::span<const std::string_view> prompts, const OwnTextOptions& options,
                                      const fs::path& cache_folder);

// The prompts that `eval` uses when it is given no text. Calibration must never use them.
std::span<const std::string_view> evaluation_prompts();

}  // namespace bitsmith

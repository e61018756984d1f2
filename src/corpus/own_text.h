#pragma once

#include <cstdint>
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

// The same, kept in the ResultCache at `cache_folder` unless that is empty.
std::vector<Sequence> cached_own_text(const fs::path& model_folder, Backend& backend,
                                      std::span<const std::string_view> prompts, const OwnTextOptions& options,
                                      const fs::path& cache_folder);

// The prompts that `eval` uses when it is given no text. Calibration must never use them.
std::span<const std::string_view> evaluation_prompts();

}  // namespace bitsmith

#pragma once

#include <cstdint>
#include <optional>

#include "base/file.h"
#include "base/thread_pool.h"

namespace bitsmith {

enum class SynthFormat {
  kBf16,  // Hugging Face names, with experts as the family publishes them
  kFp8,   // the same weights rounded to E4M3 in 128×128 blocks, experts one by one if the family has such names
  kMlx,   // random codes at the bits of mixed-4bit, unrelated to the other two
};

struct SynthOptions {
  SynthFormat format = SynthFormat::kBf16;
  std::optional<int> layers;  // in place of the config's
  uint64_t seed = 0;
  bool overwrite = false;
};

// A whole model folder with seeded random weights, a byte-level tokenizer (ids below 256 are bytes) and a ChatML
// template. The vocabulary must have at least 259 entries; <|endoftext|>, <|im_start|> and <|im_end|> are 256 to 258.
// `path` is a config file, such as those of tests/data/configs, or a folder that has one.
void synthesize_from_file(const fs::path& path, const fs::path& output, const SynthOptions& options, ThreadPool& pool);

}  // namespace bitsmith

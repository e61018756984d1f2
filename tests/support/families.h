#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "support/files.h"

namespace bitsmith::testing {

// The names of the configs in tests/data/configs. A family that has one there is in every suite that takes these.
inline std::vector<std::string> all_families() {
#if defined(BITSMITH_SANITIZED)
  // Sanitizers look at the blocks, and these have every kind and option between them.
  return {"deepseek_v3", "gemma3_text", "gemma4_moe",   "gemma4_small",      "gpt_oss",
          "granitemoe",  "lfm2",        "llama",        "ministral3",        "phi3",
          "qwen3_5_moe", "qwen3_next",  "muse_glimmer", "nemotron_h_latent", "qwen4_exp"};
#else
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(test_data("configs"))) names.push_back(entry.path().stem().string());
  std::ranges::sort(names);
  return names;
#endif
}

}  // namespace bitsmith::testing

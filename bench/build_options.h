#pragma once

#include <span>

#include "job/options.h"

namespace bitsmith {

// From SOURCE OUTPUT KEYWORD=VALUE..., with Python's keywords. An earlier output is replaced, and nothing is cached.
inline void set_build_options(Options& options, std::span<const std::string> words) {
  options.source.set({words[0]});
  options.output.set({words[1]});
  options.overwrite.set({"true"});
  options.no_cache.set({"true"});
  for (const std::string& word : words.subspan(2)) {
    options.set(word.substr(0, word.find('=')), {word.substr(word.find('=') + 1)});
  }
}

}  // namespace bitsmith

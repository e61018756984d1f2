#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/engine.h"

namespace bitsmith {

struct Completion {
  std::vector<Token> tokens;  // with the stop token, if one ended it
  std::string text;
  std::optional<Finish> finish;  // none if the callback stopped it
  Usage usage;
};

// Runs an idle engine until the answer ends, calling check_interrupt() between steps. It throws the request's error.
// `on_event` sees each token as it is made, and returns false to stop.
Completion generate(Engine& engine, Request request, const std::function<bool(const Event&)>& on_event = {});

}  // namespace bitsmith

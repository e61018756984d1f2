#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/engine.h"

// Loops around an idle engine, for callers that just want answers. They call check_interrupt() between steps,
// and throw the error of any request that fails.
namespace bitsmith {

struct Completion {
  std::vector<Token> tokens;  // with the stop token, if one ended it
  std::string text;
  std::optional<Finish> finish;  // none if the callback stopped it
  Usage usage;
};

// `on_event` sees each token as it is made, and returns false to stop.
Completion generate(Engine& engine, Request request, const std::function<bool(const Event&)>& on_event = {});

// Batched, with the answers in the order of the requests. `on_done` gets the index of each as it ends.
std::vector<Completion> generate_all(Engine& engine, std::vector<Request> requests,
                                     const std::function<void(size_t)>& on_done = {});

}  // namespace bitsmith

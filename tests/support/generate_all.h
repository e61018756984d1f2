#pragma once

#include <map>
#include <vector>

#include "engine/generate.h"

namespace bitsmith::testing {

// Runs the requests as one batch. The answers are in their order. After an error the engine is idle again.
inline std::vector<Completion> generate_all(Engine& engine, const std::vector<Request>& requests) {
  std::map<RequestId, size_t> places;
  for (const Request& request : requests) places.emplace(engine.add(request), places.size());
  std::vector<Completion> completions(requests.size());
  while (!engine.idle()) {
    for (const Event& event : engine.step()) {
      if (event.error) {
        for (const auto& [id, place] : places) engine.cancel(id);
        std::rethrow_exception(event.error);
      }
      Completion& completion = completions[places.at(event.id)];
      if (event.token != kNoToken) completion.tokens.push_back(event.token);
      completion.text += event.text;
      completion.finish = event.finish;
      completion.usage = event.usage;
    }
  }
  return completions;
}

}  // namespace bitsmith::testing

#include "engine/generate.h"

#include <algorithm>

#include "base/error.h"
#include "base/interrupt.h"

namespace bitsmith {

namespace {

std::vector<Completion> run_requests(Engine& engine, std::vector<Request> requests,
                                     FunctionRef<bool(size_t, const Event&)> on_event) {
  BITSMITH_CHECK(engine.idle());
  std::vector<Completion> completions(requests.size());
  std::vector<RequestId> ids;  // ascending
  ids.reserve(requests.size());
  try {
    for (Request& request : requests) ids.push_back(engine.add(std::move(request)));
    while (!engine.idle()) {
      check_interrupt();
      // With drafts, a step may have more events for a request that has just been stopped.
      RequestId stopped = 0;
      for (const Event& event : engine.step()) {
        if (event.id == stopped) continue;
        if (event.error) std::rethrow_exception(event.error);
        const size_t index = std::ranges::lower_bound(ids, event.id) - ids.begin();
        Completion& completion = completions[index];
        if (event.token != kNoToken) completion.tokens.push_back(event.token);
        completion.text += event.text;
        completion.finish = event.finish;
        completion.usage = event.usage;
        if (!on_event(index, event)) engine.cancel(stopped = event.id);
      }
    }
  } catch (...) {
    for (const RequestId id : ids) engine.cancel(id);
    throw;
  }
  return completions;
}

}  // namespace

Completion generate(Engine& engine, Request request, const std::function<bool(const Event&)>& on_event) {
  std::vector<Request> requests;
  requests.push_back(std::move(request));
  const auto relay = [&](size_t, const Event& event) { return !on_event || on_event(event); };
  return std::move(run_requests(engine, std::move(requests), relay).front());
}

std::vector<Completion> generate_all(Engine& engine, std::vector<Request> requests,
                                     const std::function<void(size_t)>& on_done) {
  return run_requests(engine, std::move(requests), [&](size_t index, const Event& event) {
    if (event.finish && on_done) on_done(index);
    return true;
  });
}

}  // namespace bitsmith

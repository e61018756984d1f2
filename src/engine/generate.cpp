#include "engine/generate.h"

#include "base/error.h"
#include "base/interrupt.h"

namespace bitsmith {

Completion generate(Engine& engine, Request request, const std::function<bool(const Event&)>& on_event) {
  BITSMITH_CHECK(engine.idle());
  Completion completion;
  const RequestId id = engine.add(std::move(request));
  try {
    while (!engine.idle()) {
      check_interrupt();
      for (const Event& event : engine.step()) {
        if (event.error) std::rethrow_exception(event.error);
        if (event.token != kNoToken) completion.tokens.push_back(event.token);
        completion.text += event.text;
        completion.finish = event.finish;
        completion.usage = event.usage;
        if (on_event && !on_event(event)) {
          engine.cancel(id);
          return completion;
        }
      }
    }
  } catch (...) {
    engine.cancel(id);
    throw;
  }
  return completion;
}

}  // namespace bitsmith

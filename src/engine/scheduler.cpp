#include "engine/scheduler.h"

#include <algorithm>

namespace bitsmith {

int64_t Scheduler::Running::rows_to_border() const {
  int64_t end = prompt_length;
  for (const int64_t border : borders) {
    if (border > position) end = std::min(end, border);
  }
  return end - position;
}

void Scheduler::remove(RequestId id) {
  std::erase(waiting_, id);
  std::erase_if(running_, [&](const Running& request) { return request.id == id; });
}

void Scheduler::start(RequestId id, int64_t prompt_length, int64_t position, std::vector<int64_t> borders) {
  running_.push_back({id, prompt_length, position, std::move(borders)});
  std::erase(waiting_, id);
}

void Scheduler::add_border(RequestId id, int64_t border) {
  std::ranges::find(running_, id, &Running::id)->borders.push_back(border);
}

void Scheduler::advance(RequestId id, int64_t rows) { std::ranges::find(running_, id, &Running::id)->position += rows; }

void Scheduler::hold(RequestId id, bool held) { std::ranges::find(running_, id, &Running::id)->held = held; }

void Scheduler::put_back(RequestId id) {
  remove(id);
  waiting_.push_front(id);
}

const StepPlan& Scheduler::plan_step() {
  plan_.decode.clear();
  plan_.prompt.clear();
  std::vector<Running*> prompts;
  for (Running& request : running_) {
    if (request.position < request.prompt_length) {
      prompts.push_back(&request);
    } else if (!request.held) {
      plan_.decode.push_back({request.id, request.position++, 1});
    }
  }

  int64_t budget = plan_.decode.empty() ? limits_.chunk_alone : limits_.chunk_shared;
  const auto take = [&](Running& request, int64_t most) {
    const int64_t length = std::min(request.rows_to_border(), most);
    if (length <= 0) return;
    plan_.prompt.push_back({request.id, request.position, length});
    request.position += length;
    budget -= length;
  };
  // Half of the budget is the oldest prompt's, so it always ends. The shortest share the rest, so they never wait long.
  if (prompts.empty()) return plan_;
  Running& oldest = *prompts.front();
  const int64_t reserved = std::min(oldest.rows_to_border(), ceil_div(budget, 2));
  const auto rows_left = [](const Running* request) { return request->prompt_length - request->position; };
  std::ranges::stable_sort(prompts, {}, rows_left);
  bool oldest_served = false;
  for (Running* request : prompts) {
    oldest_served = oldest_served || request == &oldest;
    take(*request, oldest_served ? budget : budget - reserved);
  }
  return plan_;
}

}  // namespace bitsmith

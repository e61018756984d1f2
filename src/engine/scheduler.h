#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "engine/request.h"

namespace bitsmith {

struct BatchLimits {
  int max_running = 8;
  int64_t chunk_alone = 2048;  // prompt rows in a step while nobody decodes
  int64_t chunk_shared = 256;  // prompt rows in a step that keeps a decoding request waiting
};

// Rows position…position+length−1 of one request.
struct Chunk {
  RequestId id = 0;
  int64_t position = 0, length = 0;
  bool operator==(const Chunk&) const = default;
};

struct StepPlan {
  std::vector<Chunk> decode, prompt;
};

// Decides which rows each step runs. It knows lengths only, never tokens or a model.
class Scheduler {
 public:
  explicit Scheduler(const BatchLimits& limits) : limits_(limits) {}

  void add(RequestId id) { waiting_.push_back(id); }
  void remove(RequestId id);

  // Those that wait, in the order in which they should start.
  const std::deque<RequestId>& queue() const { return waiting_; }
  bool has_room() const { return running() < limits_.max_running; }
  // Starts a waiting request with `position` rows already done. No chunk will cross any of `borders`.
  void start(RequestId id, int64_t prompt_length, int64_t position, std::vector<int64_t> borders = {});
  void add_border(RequestId id, int64_t border);
  // Its accepted drafts count as done too.
  void advance(RequestId id, int64_t rows);
  // A request that is held keeps its place, but gets no rows.
  void hold(RequestId id, bool held);
  // A running request waits again, ahead of the others.
  void put_back(RequestId id);

  // The next step's rows, which count as done from here on.
  const StepPlan& plan_step();

  int64_t waiting() const { return std::ssize(waiting_); }
  int64_t running() const { return std::ssize(running_); }

 private:
  struct Running {
    RequestId id;
    int64_t prompt_length, position;
    std::vector<int64_t> borders;
    bool held = false;

    int64_t rows_to_border() const;
  };

  BatchLimits limits_;
  std::deque<RequestId> waiting_;
  std::vector<Running> running_;  // oldest first
  StepPlan plan_;
};

}  // namespace bitsmith

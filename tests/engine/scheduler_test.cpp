#include "engine/scheduler.h"

#include <gmock/gmock.h>

#include <map>
#include <random>

namespace bitsmith {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

void start_request(Scheduler& scheduler, RequestId id, int64_t length, std::vector<int64_t> borders = {}) {
  scheduler.add(id);
  ASSERT_TRUE(scheduler.has_room());
  scheduler.start(id, length, 0, std::move(borders));
}

TEST(Scheduler, PrefillsInChunksAndThenDecodes) {
  Scheduler scheduler({.chunk_alone = 100});
  start_request(scheduler, 1, 250, {120});
  for (const Chunk& chunk : {Chunk{1, 0, 100}, Chunk{1, 100, 20}, Chunk{1, 120, 100}, Chunk{1, 220, 30}}) {
    EXPECT_THAT(scheduler.plan_step().prompt, ElementsAre(chunk));
  }
  const StepPlan& plan = scheduler.plan_step();
  EXPECT_THAT(plan.prompt, IsEmpty());
  EXPECT_THAT(plan.decode, ElementsAre(Chunk{1, 250, 1}));
}

TEST(Scheduler, ALongPromptStallsNeitherDecodingNorAShortPrompt) {
  Scheduler scheduler({.chunk_alone = 100, .chunk_shared = 10});
  start_request(scheduler, 1, 10'000);
  start_request(scheduler, 2, 30);
  EXPECT_THAT(scheduler.plan_step().prompt, ElementsAre(Chunk{2, 0, 30}, Chunk{1, 0, 70}));
  const StepPlan& plan = scheduler.plan_step();
  EXPECT_THAT(plan.decode, ElementsAre(Chunk{2, 30, 1}));
  EXPECT_THAT(plan.prompt, ElementsAre(Chunk{1, 70, 10}));
}

TEST(Scheduler, ShortPromptsCannotStarveALongOne) {
  Scheduler scheduler({.chunk_alone = 100});
  start_request(scheduler, 1, 10'000);
  start_request(scheduler, 2, 100);
  EXPECT_THAT(scheduler.plan_step().prompt, ElementsAre(Chunk{2, 0, 50}, Chunk{1, 0, 50}));
}

TEST(Scheduler, StartsInOrderAsPlacesComeFree) {
  Scheduler scheduler({.max_running = 1});
  start_request(scheduler, 1, 5);
  for (const RequestId id : {2, 3, 4}) scheduler.add(id);
  EXPECT_FALSE(scheduler.has_room());
  scheduler.remove(2);
  scheduler.remove(1);
  EXPECT_TRUE(scheduler.has_room());
  EXPECT_THAT(scheduler.queue(), ElementsAre(3, 4));
  scheduler.start(4, 5, 0);
  scheduler.put_back(4);
  EXPECT_THAT(scheduler.queue(), ElementsAre(4, 3));
}

TEST(Scheduler, RunsEveryRowOnceAndInOrderWithinItsLimits) {
  struct Followed {
    int64_t length, border, position = 0;
  };
  std::mt19937 random(1);
  Scheduler scheduler({.max_running = 4, .chunk_alone = 33, .chunk_shared = 7});
  std::map<RequestId, Followed> requests;
  for (RequestId id = 0; id < 200; ++id) {
    requests[id] = {static_cast<int64_t>(1 + random() % 90), static_cast<int64_t>(random() % 90)};
    scheduler.add(id);
  }
  while (!requests.empty()) {
    while (scheduler.has_room() && scheduler.waiting() > 0) {
      const RequestId id = scheduler.queue().front();
      scheduler.start(id, requests[id].length, 0, {requests[id].border});
    }
    ASSERT_LE(scheduler.running(), 4);
    const StepPlan plan = scheduler.plan_step();
    int64_t rows = 0;
    for (const Chunk& chunk : plan.prompt) {
      Followed& request = requests.at(chunk.id);
      ASSERT_EQ(chunk.position, request.position);
      request.position += chunk.length;
      ASSERT_LE(request.position, request.length);
      ASSERT_FALSE(chunk.position < request.border && request.border < request.position);
      rows += chunk.length;
    }
    ASSERT_LE(rows, plan.decode.empty() ? 33 : 7);
    ASSERT_GT(rows + std::ssize(plan.decode), 0);
    for (const Chunk& chunk : plan.decode) {
      ASSERT_EQ(chunk.position, requests.at(chunk.id).position++);
      if (random() % 5 > 0) continue;
      scheduler.remove(chunk.id);
      requests.erase(chunk.id);
    }
  }
}

}  // namespace
}  // namespace bitsmith

#pragma once

#include <algorithm>
#include <barrier>
#include <future>
#include <vector>

#include "base/error.h"
#include "base/system.h"
#include "base/team.h"

namespace bitsmith {

// Ranks as threads of one process, for tests and replays.
class ThreadRanks {
 public:
  // One all-gather: the processor time of the rank that took longest to reach it, and the bytes that each gave.
  struct Gather {
    double seconds = 0;
    int64_t bytes = 0;
  };

  explicit ThreadRanks(int size) : size_(size), meeting_(size), ranks_(size) {}

  // Calls `work` on a thread for each rank. If one throws, the others fail at their next gather, and the first error is
  // rethrown.
  void run(FunctionRef<void(Team&)> work) {
    std::vector<std::future<void>> threads;
    for (int rank = 0; rank < size_; ++rank) {
      threads.push_back(std::async(std::launch::async, [&, rank] {
        try {
          Team team(std::make_unique<Link>(*this, rank));
          work(team);
          // So that the time after the last gather counts.
          Link(*this, rank).all_gather({}, true);
        } catch (...) {
          if (!failed_.exchange(true)) error_ = std::current_exception();
          meeting_.arrive_and_drop();
        }
      }));
    }
    for (std::future<void>& thread : threads) thread.get();
    if (error_) std::rethrow_exception(error_);
  }

  const std::vector<Gather>& gathers() const { return gathers_; }

 private:
  struct Rank {
    std::vector<uint8_t> given, gathered;
    double left_at = 0, worked = 0;
  };

  class Link final : public Transport {
   public:
    Link(ThreadRanks& all, int rank) : all_(all), rank_(rank) {}
    int rank() const override { return rank_; }
    int size() const override { return all_.size_; }

    Bytes all_gather(Bytes own, bool) override {
      Rank& self = all_.ranks_[rank_];
      self.worked = thread_cpu_seconds() - self.left_at;
      self.given.assign(own.begin(), own.end());
      all_.meeting_.arrive_and_wait();
      if (all_.failed_) fail(ErrorKind::kNetwork, "another rank has stopped");
      self.gathered.clear();
      for (const Rank& other : all_.ranks_) {
        BITSMITH_CHECK(other.given.size() == own.size());
        self.gathered.insert(self.gathered.end(), other.given.begin(), other.given.end());
      }
      if (rank_ == 0) {
        all_.gathers_.push_back({std::ranges::max_element(all_.ranks_, {}, &Rank::worked)->worked, std::ssize(own)});
      }
      all_.meeting_.arrive_and_wait();
      self.left_at = thread_cpu_seconds();
      return self.gathered;
    }

   private:
    ThreadRanks& all_;
    int rank_;
  };

  int size_;
  std::barrier<> meeting_;
  std::vector<Rank> ranks_;
  std::vector<Gather> gathers_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

}  // namespace bitsmith

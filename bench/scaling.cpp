// A simulation of many cores. A job is cut up as for 1, 16 and 64 threads and run on one, while the processor time of
// every task and of the code between loops is recorded. The record is then replayed on that many threads. Memory
// bandwidth, shared caches and waits for the disk are left out.
// usage: bench_scaling prefill MODEL TOKENS
//        bench_scaling calibrate SOURCE TOKENS OUTPUT TEXT...
#include <fmt/format.h>

#include <cstdlib>
#include <deque>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/system.h"
#include "engine/runner.h"
#include "job/driver.h"

namespace {

using namespace bitsmith;

// For the other threads to notice a loop and for its caller to notice the end, and for one task to be claimed.
constexpr double kLoopSeconds = 2e-6, kTaskSeconds = 1e-7;

// A task is stretches of work on one thread, each but the last followed by a loop.
struct Stretch;
using Task = std::vector<Stretch>;
struct Stretch {
  double seconds = 0;
  std::vector<Task> loop;
};

class Recorder {
 public:
  Task record(FunctionRef<void()> work) {
    Task task;
    Task* const outer = std::exchange(current_, &task);
    mark_ = thread_cpu_seconds();
    work();
    task.push_back({thread_cpu_seconds() - mark_, {}});
    current_ = outer;
    return task;
  }

  void run_loop(int64_t count, FunctionRef<void(int64_t)> body) {
    Stretch stretch{thread_cpu_seconds() - mark_, {}};
    for (int64_t index = 0; index < count; ++index) stretch.loop.push_back(record([&] { body(index); }));
    if (current_ != nullptr) current_->push_back(std::move(stretch));
    mark_ = thread_cpu_seconds();
  }

 private:
  Task* current_ = nullptr;
  double mark_ = 0;
};

// By ThreadPool's rules: a loop's caller takes its tasks, and free threads take those of the oldest loop that has any.
// A caller with none left waits, and only the outermost one is free meanwhile.
class Replay {
 public:
  explicit Replay(int threads) : free_threads_(threads - 1), shared_(threads > 1) {}

  double seconds_of(const Task& job) {
    run_stretch(frames_.emplace_back(Frame{&job}));
    while (!due_.empty()) {
      const auto next = due_.extract(due_.begin());
      now_ = next.key();
      end_stretch(*next.mapped());
      for (; free_threads_ > 0 && !open_.empty(); open_.front()->has_tasks() ? void() : open_.pop_front()) {
        if (!open_.front()->has_tasks()) continue;
        --free_threads_;
        start_task(*open_.front(), false);
      }
    }
    return now_;
  }

  double work() const { return work_; }

 private:
  struct Frame {
    const Task* task;
    Frame* caller = nullptr;
    bool on_callers_thread = false;
    size_t stretch = 0, started = 0, unfinished = 0;

    const std::vector<Task>& loop() const { return (*task)[stretch].loop; }
    bool has_tasks() const { return unfinished > 0 && started < loop().size(); }
  };

  void run_stretch(Frame& frame) {
    const double seconds = (*frame.task)[frame.stretch].seconds;
    work_ += seconds;
    due_.emplace(now_ + seconds + (!shared_ ? 0 : frame.stretch > 0 ? kLoopSeconds : kTaskSeconds), &frame);
  }

  void start_task(Frame& caller, bool on_its_thread) {
    run_stretch(frames_.emplace_back(Frame{&caller.loop()[caller.started++], &caller, on_its_thread}));
  }

  void end_stretch(Frame& frame) {
    if (!frame.loop().empty()) {
      frame.started = 0;
      frame.unfinished = frame.loop().size();
      open_.push_back(&frame);
      return start_task(frame, true);
    }
    if (frame.caller == nullptr) return;
    Frame& caller = *frame.caller;
    --caller.unfinished;
    if (frame.on_callers_thread && caller.has_tasks()) return start_task(caller, true);
    if (!frame.on_callers_thread || caller.caller == nullptr) ++free_threads_;
    if (caller.unfinished > 0) return;
    if (caller.caller == nullptr) --free_threads_;
    ++caller.stretch;
    run_stretch(caller);
  }

  int free_threads_;
  bool shared_;
  double now_ = 0, work_ = 0;
  std::deque<Frame> frames_;
  std::deque<Frame*> open_;
  std::multimap<double, Frame*> due_;
};

Task record_prefill(const std::vector<std::string>& words, Backend& backend, Recorder& recorder) {
  const Model model(words[1]);
  std::vector<Token> tokens(std::stoi(words[2]));
  for (Token& token : tokens) token = static_cast<Token>((&token - tokens.data()) * 7919 % model.config().vocab);
  Runner runner(model, backend, Activations::kInt8);
  const auto prefill = [&] {
    SequenceState state;
    const Slice slice{&state, 0, std::ssize(tokens)};
    runner.run(tokens, {&slice, 1}, Phase::kPrompt);
    runner.logits(std::vector{slice.length - 1});
  };
  prefill();
  return recorder.record(prefill);
}

Task record_calibration(const std::vector<std::string>& words, Backend& backend, Recorder& recorder) {
  Options options(cmd::kQuantize);
  options.source.set({words[1]});
  options.calibration_tokens.set({words[2]});
  options.output.set({words[3]});
  options.calibration.set({words.begin() + 4, words.end()});
  options.overwrite.set({"true"});
  return recorder.record([&] { run_job(options, backend); });
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const bool prefills = words.size() == 3 && words[0] == "prefill";
  if (!prefills && (words.size() < 5 || words[0] != "calibrate")) {
    fmt::print(stderr, "usage: bench_scaling prefill MODEL TOKENS, or calibrate SOURCE TOKENS OUTPUT TEXT...\n");
    return 2;
  }
  fmt::print("| Threads | Work, s | Replayed, s | Threads busy | Efficiency |\n| ---: | ---: | ---: | ---: | ---: |\n");
  double alone = 0;
  for (const int threads : {1, 16, 64}) {
    Recorder recorder;
    ThreadPool pool(threads, [&](int64_t count, FunctionRef<void(int64_t)> body) { recorder.run_loop(count, body); });
    const auto backend = make_backend("cpu", pool);
    Replay replay(threads);
    const double seconds =
        replay.seconds_of((prefills ? record_prefill : record_calibration)(words, *backend, recorder));
    if (threads == 1) alone = seconds;
    fmt::print("| {} | {:.2f} | {:.3f} | {:.2f} | {:.2f} |\n", threads, replay.work(), seconds,
               replay.work() / seconds / threads, alone / seconds / threads);
    std::fflush(stdout);
  }
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}

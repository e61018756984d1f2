// A simulation of a build on several machines. The ranks are threads here. Between two all-gathers the job takes the
// processor time of the slowest, and each all-gather takes its bytes once around a ring.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "build_options.h"
#include "job/driver.h"
#include "thread_ranks.h"

using namespace bitsmith;

namespace {

constexpr double kLinkBytesPerSecond = 10e9 / 8, kHopSeconds = 100e-6;

struct Replayed {
  double computing = 0, bytes = 0, hops = 0;
};

Replayed replay(std::span<const std::string> words, int size) {
  ThreadRanks ranks(size);
  ranks.run([&](Team& team) {
    Options options(cmd::kBuild);
    set_build_options(options, words);
    ThreadPool pool(1);
    const auto backend = make_backend("cpu", pool);
    backend->join(team);
    run_job(options, *backend);
  });
  Replayed total;
  for (const ThreadRanks::Gather& gather : ranks.gathers()) {
    total.computing += gather.seconds;
    total.bytes += static_cast<double>(gather.bytes * (size - 1));
    total.hops += size - 1;
  }
  return total;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 5) {
    fmt::print(stderr,
               "usage: bench_rank_replay RANKS NARROWING SOURCE OUTPUT target_bpw=4.6 [KEYWORD=VALUE...]\n"
               "NARROWING is how many times wider the real model is than SOURCE, with as many times the tokens.\n");
    return 2;
  }
  const int size = std::stoi(words[0]);
  const double narrowing = std::stod(words[1]);
  // Many ranks first, since they are what may not fit in memory.
  const Replayed many = replay(std::span(words).subspan(2), size), one = replay(std::span(words).subspan(2), 1);
  fmt::print("One rank: {:.1f} s. {} ranks: {:.1f} s of computing, and {:.2f} GB over each link\n", one.computing, size,
             many.computing, many.bytes / 1e9);
  // Products grow with the cube of the width, and rows and weights with its square.
  const double sending = (many.bytes / kLinkBytesPerSecond + many.hops * kHopSeconds) / narrowing;
  fmt::print("| Cores of each machine | Speed-up at 10 Gb/s |\n| ---: | ---: |\n");
  for (const int cores : {1, 2, 8, 16})
    fmt::print("| {} | {:.2f} |\n", cores, one.computing / (many.computing + cores * sending));
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}

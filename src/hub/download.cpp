#include "hub/download.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/units.h"

namespace bitsmith {

namespace {

constexpr size_t kConnections = 4;
constexpr int64_t kAnnouncedBytes = 10'000'000;

// Runs `work` on several threads, which an interrupt of this one stops. The first failure stops the others.
void run_on_threads(size_t count, FunctionRef<void()> work) {
  std::atomic<bool> stopping = false;
  const auto run = [&] {
    const InterruptScope scope([&] { return stopping.load(); });
    try {
      work();
    } catch (...) {
      if (!stopping.exchange(true)) throw;
    }
  };
  std::vector<std::future<void>> threads;
  try {
    while (threads.size() < count) threads.push_back(std::async(std::launch::async, run));
    for (std::future<void>& thread : threads) {
      while (thread.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) check_interrupt();
      thread.get();
    }
  } catch (...) {
    stopping = true;
    throw;
  }
}

}  // namespace

void download_files(const HubSettings& settings, const Repository& repository, const std::vector<RemoteFile>& files) {
  const ModelCache cache(settings, repository.name);
  int64_t total = 0, missing = 0;
  for (const RemoteFile& file : files) {
    total += file.size;
    missing += cache.missing_bytes(repository.commit, file);
  }
  if (missing > 0 && missing > cache.free_bytes()) {
    fail(ErrorKind::kIo, "{} needs {} more in {}, where {} is free; make room, or set HF_HOME to another disk",
         repository.name, format_size(missing), settings.cache.string(), format_size(cache.free_bytes()));
  }
  if (missing >= kAnnouncedBytes) note("Downloading {} of {}", format_size(missing), repository.name);

  Progress progress("Downloading", total, total - missing);
  std::atomic<size_t> next = 0;
  run_on_threads(std::min(kConnections, files.size()), [&] {
    HubConnection connection(settings);
    for (size_t index = next++; index < files.size(); index = next++) {
      cache.add_file(repository.commit, files[index], [&](ByteRange range, BodySink sink) {
        read_remote_file(connection, settings, repository, files[index], range, [&](std::string_view data) {
          sink(data);
          progress.advance(std::ssize(data));
        });
      });
    }
  });
}

}  // namespace bitsmith

#include "backend/mlx/launched_team.h"

#include <csignal>
#include <cstdlib>

#include "backend/mlx/plugin_loader.h"
#include "base/error.h"

namespace bitsmith {

namespace {

// By the variables that mlx.launch sets for each. Null if this process is alone.
const char* launched_transport() {
  constexpr int64_t kLargestHostFile = 1 << 20;
  const auto is_set = [](const char* name) { return std::getenv(name) != nullptr; };
  const auto is_several = [&](const char* name) { return is_set(name) && std::atoi(std::getenv(name)) > 1; };
  if (is_several("OMPI_COMM_WORLD_SIZE")) return "mpi";
  if (!is_set("MLX_RANK")) return nullptr;
  if (is_several("MLX_WORLD_SIZE")) return "nccl";
  if (is_set("MLX_IBV_DEVICES")) return "jaccl";
  // For one host the file is blank.
  const bool has_hosts =
      is_set("MLX_HOSTFILE") && read_file(std::getenv("MLX_HOSTFILE"), kLargestHostFile).find('[') != std::string::npos;
  return has_hosts ? "ring" : nullptr;
}

class MlxTransport final : public Transport {
 public:
  explicit MlxTransport(const char* name) : api_(load_plugin()) {
    // The ring writes to its sockets without guarding against this.
    std::signal(SIGPIPE, SIG_IGN);
    if (api_.join(name, &rank_, &size_)) return;
    fail(ErrorKind::kNetwork, "cannot join the other ranks: {}; check the hosts and --backend of mlx.launch",
         last_error());
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  Bytes all_gather(Bytes own, bool all_ready) override {
    // Enough for a link of 1 MB/s.
    const double seconds = all_ready ? 30 + static_cast<double>(own.size() * size_) / 1e6 : 0;
    const void* all = api_.all_gather(own.data(), std::ssize(own), seconds);
    if (all != nullptr) return {static_cast<const uint8_t*>(all), own.size() * size_};
    fail(ErrorKind::kNetwork,
         "another rank has stopped ({}); run the same command to resume, on any number of machines", last_error());
  }

 private:
  const char* last_error() const {
    bool out_of_memory = false;
    return api_.last_error(&out_of_memory);
  }

  const plugin::Api& api_;
  int32_t rank_ = 0, size_ = 1;
};

}  // namespace

Team& launched_team() {
  static Team team = [] {
    const char* transport = launched_transport();
    return Team(transport != nullptr ? std::make_unique<MlxTransport>(transport) : nullptr);
  }();
  return team;
}

}  // namespace bitsmith

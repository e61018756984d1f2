#include <chrono>
#include <future>
#include <thread>

#include "backend/mlx/plugin/session.h"

namespace bitsmith::plugin {

namespace {

struct Membership {
  mx::distributed::Group group;
  mx::Stream stream;
  std::optional<mx::array> gathered = {};
};

std::unique_ptr<Membership> membership;

bool join(const char* transport, int32_t* rank, int32_t* size) {
  return guarded([&] {
    const mx::Device device = std::string_view(transport) == "nccl" ? mx::Device::gpu : mx::Device::cpu;
    membership = std::make_unique<Membership>(
        Membership{mx::distributed::init(true, transport), mx::new_thread_unsafe_stream(device)});
    *rank = membership->group.rank();
    *size = membership->group.size();
    return true;
  });
}

// When a rank dies while data flows both ways, the ring may wait for ever. So another thread waits for it.
void evaluate_within(const mx::array& value, double seconds) {
  std::packaged_task<void()> task([value] { mx::eval(value); });
  std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  if (done.wait_for(std::chrono::duration<double>(seconds)) == std::future_status::timeout) {
    throw std::runtime_error("a transfer has stalled");
  }
  done.get();
}

const void* all_gather(const void* own, int64_t bytes, double seconds) {
  const void* all = guarded([&]() -> const void* {
    if (!membership) throw std::runtime_error("the connection was lost earlier");
    const mx::array part(static_cast<const uint8_t*>(own), {static_cast<int>(bytes)}, mx::uint8);
    const mx::array& whole =
        membership->gathered.emplace(mx::distributed::all_gather(part, membership->group, membership->stream));
    seconds > 0 ? evaluate_within(whole, seconds) : mx::eval(whole);
    return whole.data<void>();
  });
  // The transport's threads may be stuck, or still write to the result, so neither is ever destroyed.
  if (all == nullptr) static_cast<void>(membership.release());
  return all;
}

}  // namespace

void add_collectives(Api& api) {
  api.join = join;
  api.all_gather = all_gather;
}

}  // namespace bitsmith::plugin

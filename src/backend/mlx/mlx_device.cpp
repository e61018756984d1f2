#include "backend/mlx/mlx_device.h"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "base/error.h"
#include "base/system.h"
#include "base/units.h"

namespace bitsmith {

DeviceBudget DeviceInfo::budget(int64_t bytes) const {
  constexpr int64_t kLargestPiece = int64_t{1} << 30;
  // Where the memory is the host's too, the job's own rows have the first claim.
  return {bytes / (shares_host_memory() ? 6 : 3), std::min(kLargestPiece, bytes / 10)};
}

MlxDevice::MlxDevice(const plugin::Api& api, bool gpu, ThreadPool& pool) : api_(api), gpu_(gpu), pool_(pool) {
  plugin::DeviceFacts facts;
  if (bool out_of_memory = false; !api.open(gpu, &facts)) fail(ErrorKind::kUsage, "{}", api.last_error(&out_of_memory));
  info_ = {facts.kind, facts.model, facts.memory > 0 ? facts.memory : total_memory_bytes()};
  if (const char* limit = std::getenv("BITSMITH_DEVICE_MEMORY"); limit != nullptr && *limit != 0) {
    memory_limit_ = parse_size(limit, "BITSMITH_DEVICE_MEMORY");
    info_.memory = std::min(info_.memory, memory_limit_);
  }
  budget_ = info_.budget(info_.memory);
}

void MlxDevice::fail_with_last_error() const {
  bool out_of_memory = false;
  const std::string message = api_.last_error(&out_of_memory);
  if (!out_of_memory) fail(ErrorKind::kIo, "{} failed: {}; run again, or pass --device cpu", info_.model, message);
  fail(ErrorKind::kIo, "{} is out of memory; {} and run the same command to resume, or pass --device cpu", info_.model,
       memory_limit_ > 0 ? "raise BITSMITH_DEVICE_MEMORY from " + format_size(memory_limit_)
                         : "close other programs that use it");
}

DeviceArray MlxDevice::adopt(plugin::Array* array) const {
  if (array == nullptr) fail_with_last_error();
  return {array, api_.release};
}

MlxDevice::Blank MlxDevice::allocate(plugin::Type type, std::initializer_list<int64_t> shape) const {
  const std::vector<int32_t> sizes(shape.begin(), shape.end());
  void* data = nullptr;
  DeviceArray array = run(&plugin::Api::allocate, true, type, sizes.data(), static_cast<int32_t>(sizes.size()), &data);
  return {std::move(array), static_cast<uint8_t*>(data)};
}

DeviceArray MlxDevice::upload(ConstRows x, int64_t heads) const {
  const Blank blank = heads > 0 ? allocate(plugin::Type::kF32, {x.rows, heads, x.cols / heads})
                                : allocate(plugin::Type::kF32, {x.rows, x.cols});
  const Rows to = blank.rows(x.rows, x.cols);
  pool_.for_each_row(x.rows, x.cols, [&](int64_t row) { std::copy_n(x[row], x.cols, to[row]); });
  return blank.array;
}

DeviceArray MlxDevice::upload(std::span<const float> list) const {
  const Blank blank = allocate(plugin::Type::kF32, {std::ssize(list)});
  std::ranges::copy(list, reinterpret_cast<float*>(blank.bytes));
  return blank.array;
}

DeviceArray MlxDevice::upload(std::span<const uint32_t> list, int64_t cols) const {
  const Blank blank = cols > 0 ? allocate(plugin::Type::kU32, {std::ssize(list) / cols, cols})
                               : allocate(plugin::Type::kU32, {std::ssize(list)});
  std::ranges::copy(list, reinterpret_cast<uint32_t*>(blank.bytes));
  return blank.array;
}

void MlxDevice::download(const DeviceArray& result, Rows y, const Landing& landing) const {
  const auto* all = static_cast<const float*>(api_.read(result.get()));
  if (all == nullptr) fail_with_last_error();
  const ConstRows from(all + landing.index * y.rows * y.cols, y.rows, y.cols);
  pool_.for_each_row(y.rows, y.cols, [&, alpha = landing.alpha](int64_t row) {
    const float *first = from[row], *end = first + (landing.lower_only ? std::min(row + 1, y.cols) : y.cols);
    if (landing.accumulate) {
      std::transform(first, end, y[row], y[row], [alpha](float value, float sum) { return sum + alpha * value; });
    } else {
      std::transform(first, end, y[row], [alpha](float value) { return alpha * value; });
    }
  });
}

}  // namespace bitsmith

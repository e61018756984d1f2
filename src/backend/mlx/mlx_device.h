#pragma once

#include <initializer_list>

#include "backend/device.h"
#include "backend/mlx/plugin_api.h"
#include "base/thread_pool.h"

namespace bitsmith {

using DeviceArray = std::shared_ptr<plugin::Array>;

// One of the plug-in's devices: it moves values there and back, and turns failures into errors. Safe from any thread.
class MlxDevice {
 public:
  // It is an error if there is none. The variable BITSMITH_DEVICE_MEMORY limits what it may use.
  MlxDevice(const plugin::Api& api, bool gpu, ThreadPool& pool);

  const DeviceInfo& info() const { return info_; }
  ThreadPool& pool() const { return pool_; }
  DeviceBudget budget() const { return budget_; }
  void set_budget(DeviceBudget budget) { budget_ = budget; }

  struct Blank {
    DeviceArray array;
    uint8_t* bytes;

    Rows rows(int64_t count, int64_t cols) const { return {reinterpret_cast<float*>(bytes), count, cols}; }
  };
  Blank allocate(plugin::Type type, std::initializer_list<int64_t> shape) const;
  // With `heads`, as [rows, heads, cols / heads].
  DeviceArray upload(ConstRows x, int64_t heads = 0) const;
  DeviceArray upload(std::span<const float> list) const;
  // With `cols`, as a matrix.
  DeviceArray upload(std::span<const uint32_t> list, int64_t cols = 0) const;

  // Calls one of the plug-in's operations.
  template <class Operation, class... Arguments>
  DeviceArray run(Operation plugin::Api::* operation, bool exact, const Arguments&... arguments) const {
    const plugin::Target where = target(exact);
    return adopt((api_.*operation)(&where, arguments...));
  }

  struct Landing {
    bool accumulate = false, lower_only = false;
    float alpha = 1;
    int64_t index = 0;  // in a stack of results
  };
  // y = alpha · the result, or += the same.
  void download(const DeviceArray& result, Rows y, const Landing& landing) const;

 private:
  plugin::Target target(bool exact) const { return {gpu_, exact, memory_limit_, budget_.piece_bytes}; }
  DeviceArray adopt(plugin::Array* array) const;
  [[noreturn]] void fail_with_last_error() const;

  const plugin::Api& api_;
  bool gpu_;
  ThreadPool& pool_;
  int64_t memory_limit_ = 0;
  DeviceInfo info_;
  DeviceBudget budget_;
};

}  // namespace bitsmith

#pragma once

#include <mlx/mlx.h>

#include <mutex>

#include "backend/mlx/plugin_api.h"

// What the plug-in's files share. Only they see libmlx.
namespace bitsmith::plugin {

namespace mx = mlx::core;

// MLX has one limit on the freed memory that it keeps. It is ours while one of these lives, and then again that of any
// Python program around us.
class CacheLimit {
 public:
  explicit CacheLimit(int64_t bytes);
  CacheLimit(const CacheLimit&) = delete;
  CacheLimit& operator=(const CacheLimit&) = delete;
  ~CacheLimit();
};

struct Array {
  CacheLimit limit;
  mx::array value;
};

// One call's turn on a device. MLX's default device and streams belong to any Python program around us, so each
// operation is given `stream`.
class Session {
 public:
  explicit Session(const Target& target);

  // Computes it now, which frees what it was made from.
  mx::array evaluate(const mx::array& value) const;
  Array* finish(const mx::array& value) const {
    return new Array{CacheLimit(target_.cache_bytes), evaluate(mx::contiguous(value, false, stream))};
  }

 private:
  std::scoped_lock<std::mutex> turn_;
  mx::config::ScopedUpdate precision_;
  Target target_;

 public:
  const mx::Stream stream;
};

void remember_error(const char* message);

// No exception may leave the plug-in.
template <class Work>
auto guarded(const Work& work) noexcept -> decltype(work()) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    remember_error("out of memory");
  } catch (const std::exception& error) {
    remember_error(error.what());
  }
  return {};
}

// Each file fills in its own functions.
void add_operations(Api& api);
void add_collectives(Api& api);

}  // namespace bitsmith::plugin

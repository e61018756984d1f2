#include "backend/mlx/plugin/session.h"

#include <algorithm>
#include <string>

namespace bitsmith::plugin {

namespace {

static_assert(MLX_VERSION_NUMERIC == 32'005, "libmlx has no stable interface; build against the pinned version");
constexpr const char* kPinnedVersion = "0.32.5";

std::mutex device_mutex;
thread_local std::string error_message;

std::mutex limit_mutex;
int64_t living_limits = 0;
size_t earlier_limit = 0;

mx::Stream stream_of(bool gpu) {
  if (gpu) {
    static const mx::Stream on_gpu = mx::new_thread_unsafe_stream(mx::Device::gpu);
    return on_gpu;
  }
  static const mx::Stream on_cpu = mx::new_thread_unsafe_stream(mx::Device::cpu);
  return on_cpu;
}

void check_limit(size_t bytes, int64_t limit) {
  if (limit > 0 && bytes > static_cast<size_t>(limit)) throw std::bad_alloc();
}

const char* last_error(bool* out_of_memory) {
  // As MLX's allocators, CUDA and Metal put it.
  constexpr const char* kWords[] = {"malloc]", "out of memory", "Insufficient Memory", "ALLOC_FAILED"};
  *out_of_memory =
      std::ranges::any_of(kWords, [](const char* words) { return error_message.find(words) != std::string::npos; });
  return error_message.c_str();
}

bool open_device(bool gpu, DeviceFacts* facts) {
  return guarded([&] {
    const std::scoped_lock lock(device_mutex);
    if (gpu && mx::device_count(mx::Device::gpu) == 0) throw std::runtime_error("libmlx finds no GPU");
    *facts = {!gpu ? "mlx-cpu" : mx::metal::is_available() ? "metal" : "cuda", "MLX's CPU device"};
    stream_of(gpu);
    if (!gpu) return true;
    const auto& info = mx::device_info(mx::Device::gpu);
    static const std::string model = std::get<std::string>(info.at("device_name"));
    const char* memory = mx::metal::is_available() ? "max_recommended_working_set_size" : "free_memory";
    facts->model = model.c_str();
    facts->memory = static_cast<int64_t>(std::get<size_t>(info.at(memory)));
    return true;
  });
}

// Without the lock, so that threads fill their operands while the device works.
Array* allocate(const Target* target, Type type, const int32_t* shape, int32_t dimensions, void** data) {
  return guarded([&] {
    constexpr mx::Dtype kTypes[] = {mx::float32, mx::float16, mx::bfloat16, mx::uint8, mx::uint32};
    const mx::Dtype dtype = kTypes[static_cast<int>(type)];
    size_t bytes = dtype.size();
    for (int32_t i = 0; i < dimensions; ++i) bytes *= shape[i];
    check_limit(mx::get_active_memory() + bytes, target->memory_limit);
    mx::array value(mx::allocator::malloc(bytes), mx::Shape(shape, shape + dimensions), dtype);
    *data = value.data<void>();
    if (*data == nullptr) throw std::bad_alloc();
    return new Array{CacheLimit(target->cache_bytes), std::move(value)};
  });
}

// With CUDA this copies it to the host.
const void* read_array(const Array* array) {
  return guarded([&] {
    const std::scoped_lock lock(device_mutex);
    return array->value.data<void>();
  });
}

}  // namespace

CacheLimit::CacheLimit(int64_t bytes) {
  const std::scoped_lock lock(limit_mutex);
  const size_t earlier = mx::set_cache_limit(bytes);
  if (living_limits++ == 0) earlier_limit = earlier;
}

CacheLimit::~CacheLimit() {
  const std::scoped_lock lock(limit_mutex);
  if (--living_limits == 0) mx::set_cache_limit(earlier_limit);
}

Session::Session(const Target& target)
    : turn_(device_mutex),
      precision_({{"MLX_ENABLE_TF32", target.exact ? 0 : 1}}),
      target_(target),
      stream(stream_of(target.gpu)) {
  if (target.memory_limit > 0) mx::reset_peak_memory();
}

mx::array Session::evaluate(const mx::array& value) const {
  mx::eval(value);
  check_limit(mx::get_peak_memory(), target_.memory_limit);
  return value;
}

void remember_error(const char* message) { error_message = message; }

extern "C" __attribute__((visibility("default"))) const Api* bitsmith_plugin() {
  static const Api api = [] {
    Api all{.version = kApiVersion,
            .built_for = kPinnedVersion,
            .loaded_version = [] { return mx::version(); },
            .last_error = last_error,
            .open = open_device,
            .allocate = allocate,
            .read = read_array,
            .release = [](Array* array) { delete array; }};
    add_operations(all);
    add_collectives(all);
    return all;
  }();
  return &api;
}

}  // namespace bitsmith::plugin

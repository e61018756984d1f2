#include "backend/mlx/plugin_loader.h"

#include <dlfcn.h>

#include <cstdlib>
#include <string_view>

#include "base/error.h"

#if defined(__APPLE__)
#include <mach-o/dyld.h>
#endif

namespace bitsmith {

namespace {

#if defined(__APPLE__)
constexpr const char* kInstallPlugin = "pip install ./plugin";
#else
constexpr const char* kInstallPlugin = "pip install './plugin[cuda13]'";
#endif

fs::path python_plugin_folder;

fs::path program_folder() {
  std::error_code unknown;
#if defined(__APPLE__)
  char path[4096] = {};
  uint32_t size = sizeof path;
  _NSGetExecutablePath(path, &size);
#else
  const char* path = "/proc/self/exe";
#endif
  return fs::canonical(path, unknown).parent_path();
}

const plugin::Api& open_plugin() {
  const fs::path path = find_plugin();
  if (path.empty())
    fail(ErrorKind::kUsage, "the MLX plug-in is not installed; in bitsmith's folder, run: {}", kInstallPlugin);
  // Lazily, so that another libmlx gets as far as the check of its version.
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, plugin::kEntryPoint) : nullptr;
  if (entry == nullptr) {
    fail(ErrorKind::kUsage, "the MLX plug-in does not load ({}); check any NVIDIA driver, or install it again: {}",
         dlerror(), kInstallPlugin);
  }
  const plugin::Api& api = *reinterpret_cast<const plugin::Api* (*)()>(entry)();
  if (api.version != plugin::kApiVersion) {
    fail(ErrorKind::kUsage, "{} is for another version of bitsmith; install it again: {}", path.string(),
         kInstallPlugin);
  }
  if (const std::string_view found = api.loaded_version(); found != api.built_for) {
    fail(ErrorKind::kUsage, "the MLX plug-in needs mlx {0}, and {1} is installed; run: pip install mlx=={0}",
         api.built_for, found);
  }
  return api;
}

}  // namespace

void set_plugin_folder(fs::path folder) { python_plugin_folder = std::move(folder); }

fs::path find_plugin() {
  if (const char* named = std::getenv("BITSMITH_PLUGIN"); named != nullptr && *named != 0) {
    return std::string_view(named) == "none" ? fs::path() : fs::absolute(named);
  }
  const fs::path own = program_folder();
  for (const fs::path& folder : {python_plugin_folder, own, own.parent_path() / "lib"}) {
    if (fs::path path = folder / "libbitsmith_mlx.so"; folder.is_absolute() && exists_quietly(path)) return path;
  }
  return {};
}

const plugin::Api& load_plugin() {
  static const plugin::Api& api = open_plugin();
  return api;
}

}  // namespace bitsmith

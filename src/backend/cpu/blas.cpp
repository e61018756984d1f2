#include "backend/cpu/blas.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "base/error.h"
#include "base/rows.h"

namespace bitsmith {

namespace {

#if defined(__APPLE__)
constexpr const char* kSystemBlas = "/System/Library/Frameworks/Accelerate.framework/Accelerate";
#else
constexpr const char* kSystemBlas = "none";
#endif

// The variables in load_blas come too late where NumPy has loaded Accelerate already. From macOS 15 each thread has a
// setting of its own, which this holds at one thread.
class SingleBlasThread {
 public:
  SingleBlasThread() {
    if (get_threading == nullptr || set_threading == nullptr) return;
    earlier_ = get_threading();
    set_threading(kSingleThreaded);
  }
  ~SingleBlasThread() {
    if (earlier_) set_threading(*earlier_);
  }
  SingleBlasThread(const SingleBlasThread&) = delete;
  SingleBlasThread& operator=(const SingleBlasThread&) = delete;

  static void look_up(void* library) {
    get_threading = reinterpret_cast<decltype(get_threading)>(dlsym(library, "BLASGetThreading"));
    set_threading = reinterpret_cast<decltype(set_threading)>(dlsym(library, "BLASSetThreading"));
  }

 private:
  static constexpr unsigned kSingleThreaded = 1;
  static inline unsigned (*get_threading)() = nullptr;
  static inline int (*set_threading)(unsigned) = nullptr;
  std::optional<unsigned> earlier_;
};

}  // namespace

Sgemm load_blas(const std::string& library) {
  // The pool's threads call it side by side.
  for (const char* name : {"VECLIB_MAXIMUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"}) setenv(name, "1", 0);
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* sgemm = handle != nullptr ? dlsym(handle, "cblas_sgemm") : nullptr;
  if (sgemm == nullptr) {
    fail(ErrorKind::kUsage, "BITSMITH_BLAS: {}; name a shared library with cblas_sgemm, or none", dlerror());
  }
  SingleBlasThread::look_up(handle);
  return reinterpret_cast<Sgemm>(sgemm);
}

Sgemm default_blas() {
  static const Sgemm loaded = [] {
    const char* variable = std::getenv("BITSMITH_BLAS");
    const std::string library = variable != nullptr && *variable != 0 ? variable : kSystemBlas;
    return library == "none" ? nullptr : load_blas(library);
  }();
  return loaded;
}

void blas_gemm(Sgemm sgemm, const GemmBlock& block) {
  constexpr int kRowMajor = 101, kPlain = 111, kTransposed = 112;
  const auto narrow = [](int64_t size) { return static_cast<int>(size); };
  const SingleBlasThread single;
  sgemm(kRowMajor, block.transpose_a ? kTransposed : kPlain, block.transpose_b ? kTransposed : kPlain,
        narrow(block.rows), narrow(std::min(block.cols, block.rows + block.diagonal)), narrow(block.depth), block.alpha,
        block.a, narrow(block.a_stride), block.b, narrow(block.b_stride), block.accumulate ? 1 : 0, block.c,
        narrow(block.c_stride));
}

void blas_product(Sgemm sgemm, const CpuKernels& kernels, const ProductBlock& block) {
  constexpr int64_t kDepth = 512;
  thread_local RowBuffer inputs, weights, sums;
  sums.resize(block.tokens, block.count);
  for (int64_t k = 0; k < block.weight->cols; k += kDepth) {
    const int64_t depth = std::min(kDepth, block.weight->cols - k);
    inputs.resize(block.tokens, depth);
    weights.resize(block.count, depth);
    for (int64_t t = 0; t < block.tokens; ++t) std::copy_n(row_at<float>(block.x, t) + k, depth, inputs[t]);
    for (int64_t i = 0; i < block.count; ++i) kernels.decode(*block.weight, block.first + i, k, depth, weights[i]);
    blas_gemm(sgemm, {inputs[0], weights[0], sums[0], depth, depth, block.count, block.tokens, block.count, depth,
                      false, true, k > 0, 1, block.count, nullptr});
  }
  for (int64_t t = 0; t < block.tokens; ++t) {
    if (block.accumulate) {
      kernels.add(sums[t], block.count, row_at<float>(block.y, t));
    } else {
      std::copy_n(sums[t], block.count, row_at<float>(block.y, t));
    }
  }
}

}  // namespace bitsmith

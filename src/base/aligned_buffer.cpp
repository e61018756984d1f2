#include "base/aligned_buffer.h"

#include <sys/mman.h>

#include <new>

namespace bitsmith {

namespace {
constexpr std::align_val_t kCacheLine{64};
}

AlignedBuffer::~AlignedBuffer() { ::operator delete(data_, kCacheLine); }

void AlignedBuffer::grow(size_t bytes) {
  *this = AlignedBuffer();
  data_ = ::operator new(bytes, kCacheLine);
  bytes_ = bytes;
#if defined(MADV_HUGEPAGE)
  // Small pages make a Hessian slow to touch first, and to read down its columns.
  constexpr size_t kHugePage = size_t{2} << 20;
  const size_t skipped = -reinterpret_cast<uintptr_t>(data_) % kHugePage;
  if (bytes >= 4 * kHugePage) {
    madvise(static_cast<char*>(data_) + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace bitsmith

#include "base/aligned_buffer.h"

#include <sys/mman.h>

#include <atomic>
#include <mutex>
#include <new>
#include <vector>

namespace bitsmith {

namespace {

constexpr std::align_val_t kCacheLine{64};

std::atomic<size_t> reused_bytes = 0;
std::mutex spare_mutex;
std::vector<void*> spare_buffers;

void* take_spare(size_t bytes) {
  if (bytes != reused_bytes) return nullptr;
  const std::scoped_lock lock(spare_mutex);
  if (bytes != reused_bytes || spare_buffers.empty()) return nullptr;
  void* data = spare_buffers.back();
  spare_buffers.pop_back();
  return data;
}

bool keep_spare(void* data, size_t bytes) {
  if (data == nullptr || bytes != reused_bytes) return false;
  const std::scoped_lock lock(spare_mutex);
  if (bytes != reused_bytes || spare_buffers.size() == spare_buffers.capacity()) return false;
  spare_buffers.push_back(data);
  return true;
}

}  // namespace

BufferReuse::BufferReuse(size_t bytes) {
  constexpr size_t kMostSpares = 1024;
  const std::scoped_lock lock(spare_mutex);
  if (reused_bytes != 0) return;
  spare_buffers.reserve(kMostSpares);
  reused_bytes = bytes;
  owns_ = true;
}

BufferReuse::~BufferReuse() {
  if (!owns_) return;
  const std::scoped_lock lock(spare_mutex);
  reused_bytes = 0;
  for (void* data : std::exchange(spare_buffers, {})) ::operator delete(data, kCacheLine);
}

AlignedBuffer::~AlignedBuffer() {
  if (!keep_spare(data_, bytes_)) ::operator delete(data_, kCacheLine);
}

void AlignedBuffer::grow(size_t bytes) {
  *this = AlignedBuffer();
  data_ = take_spare(bytes);
  if (data_ == nullptr) data_ = ::operator new(bytes, kCacheLine);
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

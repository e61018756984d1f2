#include "base/aligned_buffer.h"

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
}

}  // namespace bitsmith

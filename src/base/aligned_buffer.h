#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

namespace bitsmith {

// Uninitialized memory that starts on a cache line and only ever grows.
class AlignedBuffer {
 public:
  AlignedBuffer() = default;
  AlignedBuffer(AlignedBuffer&& other) noexcept { swap(other); }
  AlignedBuffer& operator=(AlignedBuffer&& other) noexcept {
    AlignedBuffer(std::move(other)).swap(*this);
    return *this;
  }
  ~AlignedBuffer();

  // Room for `count` values. Growing discards the contents.
  template <class T>
  T* reserve(int64_t count) {
    if (count * sizeof(T) > bytes_) grow(count * sizeof(T));
    return as<T>();
  }
  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }
  size_t bytes() const { return bytes_; }

 private:
  void grow(size_t bytes);
  void swap(AlignedBuffer& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
  }

  void* data_ = nullptr;
  size_t bytes_ = 0;
};

// While one lives, freed buffers of this size wait for the next that is asked for, since the system clears fresh memory
// slowly. No more are kept than were in use at once. There is one at a time in a process; a second does nothing.
class BufferReuse {
 public:
  explicit BufferReuse(size_t bytes);
  ~BufferReuse();
  BufferReuse(const BufferReuse&) = delete;
  BufferReuse& operator=(const BufferReuse&) = delete;

 private:
  bool owns_ = false;
};

}  // namespace bitsmith

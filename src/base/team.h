#pragma once

#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "base/function_ref.h"
#include "base/rows.h"
#include "base/types.h"

// Several processes, called ranks, that run one job. All take the same steps, deal out the slow loops among them, and
// then give each other the results. Those are only ever copied, never summed, so they are what one rank would get.
namespace bitsmith {

class Transport {
 public:
  virtual ~Transport() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Each rank gives as many bytes. The result has them in the order of the ranks, and lasts until the next call.
  // With `all_ready`, no rank has anything else to do first, so a long wait is a failure.
  virtual Bytes all_gather(Bytes own, bool all_ready) = 0;
};

// A result on its way between ranks. The same calls pack it on its owner and unpack it on the others.
class Parcel {
 public:
  explicit Parcel(std::vector<uint8_t>& packed) : packed_(&packed) {}
  explicit Parcel(Bytes arrived) : unread_(arrived) {}

  bool arriving() const { return packed_ == nullptr; }

  void bytes(void* data, size_t count);
  template <class T>
    requires std::is_trivially_copyable_v<T>
  void value(T& plain) {
    bytes(&plain, sizeof plain);
  }
  // A vector or a string, with its length.
  template <class List>
    requires std::is_trivially_copyable_v<typename List::value_type>
  void list(List& items) {
    size_t count = items.size();
    value(count);
    items.resize(count);
    bytes(items.data(), count * sizeof(items[0]));
  }
  // Of a shape that all ranks know.
  void rows(Rows values);
  // With its shape.
  void buffer(RowBuffer& values);

 private:
  std::vector<uint8_t>* packed_ = nullptr;
  Bytes unread_;
};

// Every rank makes the same calls in the same order, from one thread.
class Team {
 public:
  using Carry = FunctionRef<void(int64_t, Parcel&)>;

  // Without a transport, a lone rank, which any thread may use.
  explicit Team(std::unique_ptr<Transport> transport = nullptr) : transport_(std::move(transport)) {}

  // Inside `apart`, these are a lone rank's.
  int size() const { return transport_ && !apart_ ? transport_->size() : 1; }
  int rank() const { return transport_ && !apart_ ? transport_->rank() : 0; }
  bool leads() const { return rank() == 0; }
  bool owns(int64_t item) const { return item % size() == rank(); }

  // Work that this rank does by itself, so that nothing in it is dealt out further.
  void apart(FunctionRef<void()> work);
  // Takes each item from its owner to all other ranks.
  void exchange(int64_t items, Carry carry);
  // Each rank works on the items that it owns, and then they are exchanged.
  void share(int64_t items, FunctionRef<void(int64_t)> work, Carry carry);
  // For items that share one buffer: each rank makes one, and then all ranks take all of those, in order.
  void relay(int64_t items, FunctionRef<void(int64_t)> make, FunctionRef<void(Parcel&)> carry,
             FunctionRef<void(int64_t)> take);
  // From rank 0.
  void broadcast(FunctionRef<void(Parcel&)> carry);
  // One value from each rank.
  template <class T>
  std::vector<T> gather(const T& own) {
    std::vector<T> all(size(), own);
    exchange(size(), [&](int64_t from, Parcel& parcel) {
      if constexpr (std::is_trivially_copyable_v<T>) {
        parcel.value(all[from]);
      } else {
        parcel.list(all[from]);
      }
    });
    return all;
  }

 private:
  struct Delivery {
    Bytes bytes;
    int64_t items;
  };
  // Sends the `packed` items in outgoing_, and returns each rank's. All must give the same `total`.
  std::vector<Delivery> send_round(int64_t packed, int64_t total);
  void free_buffers();

  std::unique_ptr<Transport> transport_;
  bool apart_ = false;
  std::vector<uint8_t> outgoing_;
  AlignedBuffer incoming_;
};

}  // namespace bitsmith

#include "base/team.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/interrupt.h"

namespace bitsmith {

namespace {

// Of one rank in one transfer.
constexpr size_t kTransferBytes = 4 << 20;

// A round of exchange ends with the item that passes this size.
constexpr size_t kRoundBytes = 1 << 20;

// It carries the start of the items, so that small ones need no second transfer.
struct RoundHeader {
  size_t bytes;
  int64_t packed, total;
  std::array<uint8_t, 2024> start;
};

[[noreturn]] void fail_out_of_step() {
  fail(ErrorKind::kNetwork, "the ranks have fallen out of step; run the same command on each, and it will resume");
}

}  // namespace

void Parcel::bytes(void* data, size_t count) {
  auto* first = static_cast<uint8_t*>(data);
  if (!arriving()) return static_cast<void>(packed_->insert(packed_->end(), first, first + count));
  if (count > unread_.size()) fail_out_of_step();
  std::copy_n(unread_.data(), count, first);
  unread_ = unread_.subspan(count);
}

void Parcel::rows(Rows values) {
  if (values.stride == values.cols) return bytes(values.data, values.rows * values.cols * sizeof(float));
  for (int64_t row = 0; row < values.rows; ++row) bytes(values[row], values.cols * sizeof(float));
}

void Parcel::buffer(RowBuffer& values) {
  int64_t shape[] = {values.rows(), values.cols()};
  value(shape);
  rows(values.resize(shape[0], shape[1]));
}

void Team::apart(FunctionRef<void()> work) {
  if (size() == 1) return work();
  const std::unique_ptr<bool, void (*)(bool*)> rejoin(&apart_, [](bool* flag) { *flag = false; });
  apart_ = true;
  work();
}

std::vector<Team::Delivery> Team::send_round(int64_t packed, int64_t total) {
  check_interrupt();
  RoundHeader own{outgoing_.size(), packed, total, {}};
  std::copy_n(outgoing_.begin(), std::min(own.bytes, own.start.size()), own.start.begin());
  std::vector<RoundHeader> headers(size());
  const Bytes gathered = transport_->all_gather({reinterpret_cast<const uint8_t*>(&own), sizeof own}, false);
  std::memcpy(headers.data(), gathered.data(), gathered.size());
  if (std::ranges::count(headers, total, &RoundHeader::total) != size()) fail_out_of_step();

  const size_t longest = std::ranges::max_element(headers, {}, &RoundHeader::bytes)->bytes;
  outgoing_.resize(longest);
  std::vector<size_t> starts{0};
  for (const RoundHeader& header : headers) starts.push_back(starts.back() + header.bytes);
  auto* all = incoming_.reserve<uint8_t>(static_cast<int64_t>(starts.back()));
  const auto receive = [&](int from, size_t offset, Bytes part) {
    if (from == rank() || offset >= headers[from].bytes) return;
    std::memcpy(all + starts[from] + offset, part.data(), std::min(part.size(), headers[from].bytes - offset));
  };
  for (int from = 0; from < size(); ++from) receive(from, 0, headers[from].start);
  for (size_t sent = own.start.size(); sent < longest; sent += kTransferBytes) {
    const size_t count = std::min(kTransferBytes, longest - sent);
    const Bytes parts = transport_->all_gather(Bytes(outgoing_).subspan(sent, count), true);
    for (int from = 0; from < size(); ++from) receive(from, sent, parts.subspan(from * count, count));
  }
  std::vector<Delivery> deliveries;
  deliveries.reserve(size());
  for (int from = 0; from < size(); ++from) {
    deliveries.push_back(
        {{from == rank() ? outgoing_.data() : all + starts[from], headers[from].bytes}, headers[from].packed});
  }
  return deliveries;
}

// The usual ones stay, since the system clears fresh memory slowly.
void Team::free_buffers() {
  constexpr size_t kKeptBytes = 64 << 20;
  if (outgoing_.capacity() > kKeptBytes) outgoing_ = std::vector<uint8_t>();
  if (incoming_.bytes() > kKeptBytes) incoming_ = {};
}

void Team::exchange(int64_t items, Carry carry) {
  if (size() == 1) return;
  std::vector<int64_t> next(size());  // of each rank's items
  std::iota(next.begin(), next.end(), 0);
  while (std::ranges::min(next) < items) {
    outgoing_.clear();
    int64_t packed = 0;
    for (Parcel own(outgoing_); next[rank()] < items && outgoing_.size() < kRoundBytes;
         next[rank()] += size(), ++packed) {
      carry(next[rank()], own);
    }
    const std::vector<Delivery> deliveries = send_round(packed, items);
    for (int from = 0; from < size(); ++from) {
      Parcel other(deliveries[from].bytes);
      for (int64_t i = 0; from != rank() && i < deliveries[from].items; ++i, next[from] += size())
        carry(next[from], other);
    }
  }
  free_buffers();
}

void Team::share(int64_t items, FunctionRef<void(int64_t)> work, Carry carry) {
  for (int64_t item = rank(); item < items; item += size()) apart([&] { work(item); });
  exchange(items, carry);
}

void Team::relay(int64_t items, FunctionRef<void(int64_t)> make, FunctionRef<void(Parcel&)> carry,
                 FunctionRef<void(int64_t)> take) {
  for (int64_t first = 0; first < items; first += size()) {
    const bool has_item = first + rank() < items;
    if (has_item) apart([&, item = first + rank()] { make(item); });
    if (size() == 1) {
      take(first);
      continue;
    }
    outgoing_.clear();
    if (Parcel own(outgoing_); has_item) carry(own);
    const std::vector<Delivery> deliveries = send_round(has_item ? 1 : 0, items);
    // `take` may exchange things of its own.
    std::pair held(std::move(outgoing_), std::move(incoming_));
    for (int from = 0; from < size() && first + from < items; ++from) {
      Parcel parcel(deliveries[from].bytes);
      carry(parcel);
      take(first + from);
    }
    std::tie(outgoing_, incoming_) = std::move(held);
  }
  if (size() > 1) free_buffers();
}

void Team::broadcast(FunctionRef<void(Parcel&)> carry) {
  exchange(1, [&](int64_t, Parcel& parcel) { carry(parcel); });
}

}  // namespace bitsmith

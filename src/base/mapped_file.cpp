#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/file.h"

namespace bitsmith {

namespace {

// Darwin takes MADV_DONTNEED as a hint and keeps the pages. Mapping the range anew drops them.
#ifdef __APPLE__
constexpr bool kReleaseByRemapping = true;
#else
constexpr bool kReleaseByRemapping = false;
#endif

// A signal handler walks the list of these, so they are reused and never freed.
struct Mapping {
  std::atomic<uintptr_t> begin = 0, end = 0;  // both 0 while unused
  int descriptor = -1;                        // the MappedFile's
  std::atomic<bool> failed = false;
  std::string path;
  Mapping* next = nullptr;
};

std::atomic<Mapping*> all_mappings = nullptr;
std::atomic<const Mapping*> failed_read = nullptr;
struct sigaction earlier_bus_action;

Mapping* mapping_at(const void* pointer) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  for (Mapping* mapping = all_mappings; mapping != nullptr; mapping = mapping->next) {
    // Another thread may reuse the entry between the two reads.
    const uintptr_t begin = mapping->begin;
    if (address >= begin && address < mapping->end && mapping->begin == begin) return mapping;
  }
  return nullptr;
}

// Reading a page that the file no longer has raises SIGBUS, in any thread and in code that cannot throw.
void on_bus_error(int number, siginfo_t* info, void*) {
  if (Mapping* mapping = mapping_at(info->si_addr)) {
    mapping->failed = true;
    failed_read = mapping;
    auto* const address = static_cast<uint8_t*>(info->si_addr);
    void* const begin = address - (reinterpret_cast<uintptr_t>(address) - mapping->begin);
    if (mmap(begin, mapping->end - mapping->begin, PROT_READ, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0) != MAP_FAILED)
      return;
  }
  sigaction(number, &earlier_bus_action, nullptr);
  raise(number);
}

void register_mapping(Bytes bytes, const File& file) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (all_mappings == nullptr) {
    struct sigaction action{};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &earlier_bus_action);
  }
  Mapping* mapping = all_mappings;
  // One that has failed keeps its path, for the error.
  while (mapping != nullptr && (mapping->begin != 0 || mapping->failed)) mapping = mapping->next;
  if (mapping == nullptr) all_mappings = mapping = new Mapping{.next = all_mappings};
  mapping->path = file.path().string();
  mapping->descriptor = file.descriptor();
  mapping->begin = reinterpret_cast<uintptr_t>(bytes.data());
  mapping->end = mapping->begin + bytes.size();
}

void unregister_mapping(Bytes bytes) {
  Mapping& mapping = *mapping_at(bytes.data());

  mapping.end = 0;
  mapping.begin = 0;
}

std::span<uint8_t> from_page_start(Bytes range) {
  static const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t lead = reinterpret_cast<uintptr_t>(range.data()) % page;
  return {const_cast<uint8_t*>(range.data()) - lead, range.size() + lead};
}

void advise_pages(Bytes range, int advice) {
  if (range.empty()) return;
  const std::span<uint8_t> pages = from_page_start(range);
  madvise(pages.data(), pages.size(), advice);
}

// Linux caches a file in runs of up to 2 MB, and a read maps its whole run, with any neighbours that were released
// before.
Bytes with_whole_runs(Bytes range) {
  constexpr uintptr_t kRunBytes = 2 << 20;
  const Mapping* mapping = range.empty() ? nullptr : mapping_at(range.data());
  if (mapping == nullptr) return range;
  const uintptr_t offset = reinterpret_cast<uintptr_t>(range.data()) - mapping->begin, lead = offset % kRunBytes;
  const uintptr_t end =
      std::min((offset + range.size() + kRunBytes - 1) / kRunBytes * kRunBytes, mapping->end - mapping->begin);
  return {range.data() - lead, end - offset + lead};
}

bool remap_pages(Bytes range) {
  const Mapping* mapping = range.empty() ? nullptr : mapping_at(range.data());
  if (mapping == nullptr) return false;
  const std::span<uint8_t> pages = from_page_start(range);
  const auto offset = static_cast<off_t>(reinterpret_cast<uintptr_t>(pages.data()) - mapping->begin);
  return mmap(pages.data(), pages.size(), PROT_READ, MAP_SHARED | MAP_FIXED, mapping->descriptor, offset) != MAP_FAILED;
}

}  // namespace

MappedFile::MappedFile(File file)
    : file_(std::move(file)),
      stamp_(file_.stamp()),
      sample_hash_(file_.sample_hash()),
      checked_change_(stamp_.changed) {
  const auto size = static_cast<size_t>(stamp_.size);
  if (size == 0) return;
  void* data = mmap(nullptr, size, PROT_READ, MAP_SHARED, file_.descriptor(), 0);
  if (data == MAP_FAILED) {
    fail(ErrorKind::kIo, "cannot map {}: {}", file_.path().string(), std::generic_category().message(errno));
  }
  bytes_ = {static_cast<const uint8_t*>(data), size};
  register_mapping(bytes_, file_);
#ifdef MADV_HUGEPAGE
  // A token touches half a million small pages. File systems that cache in huge ones spare it those table walks.
  advise_pages(bytes_, MADV_HUGEPAGE);
#endif
}

MappedFile::MappedFile(MappedFile&& other) noexcept
    : file_(std::move(other.file_)),
      stamp_(other.stamp_),
      sample_hash_(other.sample_hash_),
      checked_change_(other.checked_change_.load()),
      bytes_(std::exchange(other.bytes_, {})) {}

MappedFile::~MappedFile() {
  if (bytes_.empty()) return;
  unregister_mapping(bytes_);
  munmap(const_cast<uint8_t*>(bytes_.data()), bytes_.size());
}

void MappedFile::check_unchanged() const {
  const FileStamp now = file_.stamp();
  bool written = now.size != stamp_.size || now.modified != stamp_.modified;
  // A copy that keeps the date shows only in the change time, which a new name, mode or Finder tag moves too.
  if (!written && now.changed != checked_change_) {
    written = file_.sample_hash() != sample_hash_;
    if (!written) checked_change_ = now.changed;
  }
  if (!written && (bytes_.empty() || !mapping_at(bytes_.data())->failed)) return;
  // This error stands for the failed read, which concerns no other work.
  const Mapping* own = mapping_at(bytes_.data());
  failed_read.compare_exchange_strong(own, nullptr);
  fail(ErrorKind::kIo, "{} was changed, cut short or became unreadable while the model was loaded; load it again",
       file_.path().string());
}

void check_mapped_files() {
  const Mapping* mapping = failed_read;
  if (mapping == nullptr) return;
  fail(ErrorKind::kIo, "{} was cut short or became unreadable during the run; run again once nothing is changing it",
       mapping->path);
}

void forget_failed_reads() { failed_read = nullptr; }

void release_mapped(Bytes range) {
  if (!kReleaseByRemapping || !remap_pages(range)) advise_pages(with_whole_runs(range), MADV_DONTNEED);
}

void prefault_mapped(Bytes range) {
#ifdef MADV_POPULATE_READ
  advise_pages(range, MADV_POPULATE_READ);
#else
  advise_pages(range, MADV_WILLNEED);
#endif
  // In a virtual machine, the host maps a page that came from disk only when it is first read.
  const volatile uint8_t* bytes = range.data();
  for (size_t offset = 0; offset < range.size(); offset += 4096) {
    [[maybe_unused]] const uint8_t byte = bytes[offset];
  }
}

}  // namespace bitsmith
